fixed:
elastic: --model.elastic_steps [2,10]
no-penalty: --model.elastic_steps [2,10] --model.kinetic 0
one-pre-ln-layer: ordinary --model.depth 1
