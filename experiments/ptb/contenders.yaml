ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 104 --model.heads 4
one-layer: ordinary --model.depth 1
