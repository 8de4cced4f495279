learning_rates: [0.0005, 0.001]
ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 54
one-layer: ordinary --model.depth 1
