ode:
ordinary: ordinary --model.weight_sets 4 --model.dim 84 --model.heads 3
one-layer: ordinary --model.depth 1
elastic: --model.elastic_steps [2,8] --model.kinetic 0.05
ode-classic: classic --model.tied_head true --model.dim 160 --model.heads 5 --model.depth 4 --model.lr 0.004
# As many updates as fit into the ODE's time, by pace.csv.
ordinary-equal-time: ordinary --model.weight_sets 4 --model.dim 84 --model.heads 3 --trainer.max_steps 2955
one-layer-equal-time: ordinary --model.depth 1 --trainer.max_steps 3449
