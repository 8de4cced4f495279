ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 52
one-layer: ordinary --model.depth 1
