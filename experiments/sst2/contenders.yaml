ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 52
one-layer: ordinary --model.depth 1
ode-classic: classic
# As many updates as fit into the ODE's time, by pace.csv.
ordinary-equal-time: ordinary --model.weight_sets 4 --model.dim 52 --trainer.max_steps 604 --trainer.max_epochs null
one-layer-equal-time: ordinary --model.depth 1 --trainer.max_steps 1514 --trainer.max_epochs null
