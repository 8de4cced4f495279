ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 104 --model.heads 4
one-layer: ordinary --model.depth 1
ode-classic: classic --model.lr 0.002
# As many updates as fit into the ODE's time, by pace.csv.
ordinary-equal-time: ordinary --model.weight_sets 4 --model.dim 104 --model.heads 4 --trainer.max_steps 2150 --trainer.max_epochs null
one-layer-equal-time: ordinary --model.depth 1 --trainer.max_steps 2619 --trainer.max_epochs null
