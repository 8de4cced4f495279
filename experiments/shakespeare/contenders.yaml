ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 84 --model.heads 3
one-layer: ordinary --model.depth 1
