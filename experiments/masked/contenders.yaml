ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 68 --model.heads 2
one-layer: ordinary --model.depth 1
ode-classic: classic --model.lr 0.002
# As many updates as fit into the ODE's time, by pace.csv.
ordinary-equal-time: ordinary --model.weight_sets 4 --model.dim 68 --model.heads 2 --trainer.max_steps 1784
one-layer-equal-time: ordinary --model.depth 1 --trainer.max_steps 2521
