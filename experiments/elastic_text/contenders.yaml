fixed:
elastic: --model.elastic_steps [2,10]
