ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 36
one-layer: ordinary --model.depth 1
ode-6-epochs: --trainer.max_epochs 6
ode-classic: classic --model.lr 0.003
# As many updates as fit into the ODE's time, by pace.csv.
ordinary-equal-time: ordinary --model.weight_sets 4 --model.dim 36 --trainer.max_steps 5207 --trainer.max_epochs null
one-layer-equal-time: ordinary --model.depth 1 --trainer.max_steps 6739 --trainer.max_epochs null
