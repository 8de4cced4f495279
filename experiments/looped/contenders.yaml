looped: --model.rounds 6 --model.depth 2
ordinary: ordinary --model.depth 3 --model.weight_sets 3
# As many updates as fit into the looped model's time, within 2% by pace.csv.
ordinary-equal-time: ordinary --model.depth 3 --model.weight_sets 3 --trainer.max_steps 3565
