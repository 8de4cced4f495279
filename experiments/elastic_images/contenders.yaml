elastic: --model.elastic_steps [2,10] --model.kinetic 0.1
ordinary-4: ordinary --model.depth 4 --model.weight_sets 4
ordinary-3: ordinary --model.depth 3 --model.weight_sets 3
ordinary-2: ordinary --model.depth 2 --model.weight_sets 2
one-layer: ordinary --model.depth 1
