all-weights:
