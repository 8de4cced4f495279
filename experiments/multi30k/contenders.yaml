ode:
ordinary: ordinary --model.weight_sets 3 --model.dim 92 --model.heads 2
one-layer: ordinary --model.depth 1
ode-classic: classic --model.lr 0.003 --model.block macaron --model.mlp_ratio 2
# As many updates as fit into the ODE's time, by pace.csv.
ordinary-equal-time: ordinary --model.weight_sets 3 --model.dim 92 --model.heads 2 --trainer.max_steps 2697 --trainer.max_epochs null
one-layer-equal-time: ordinary --model.depth 1 --trainer.max_steps 2898 --trainer.max_epochs null
