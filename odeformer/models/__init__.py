"""The transformer and the task models around it, in plain torch."""
