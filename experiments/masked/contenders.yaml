ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 68 --model.heads 2
one-layer: ordinary --model.depth 1
