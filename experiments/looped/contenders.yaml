looped: --model.rounds 6 --model.depth 2
ordinary: ordinary --model.depth 3 --model.weight_sets 3
