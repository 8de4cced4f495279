ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 84 --model.heads 3
one-layer: ordinary --model.depth 1
elastic: --model.elastic_steps [2,8] --model.kinetic 0.05
