ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 36
one-layer: ordinary --model.depth 1
