ode:
ordinary: ordinary --model.weight_sets 3 --model.dim 92
one-layer: ordinary --model.depth 1
