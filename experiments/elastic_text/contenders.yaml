fixed:
elastic: --model.elastic_steps [2,10]
reversible: --model.solver.method leapfrog --model.solver.gradient reversible
ordinary: ordinary --model.weight_sets 6
one-layer: ordinary --model.depth 1
