ode:
elastic: --model.solver.method euler --model.elastic_steps [2,6]
ordinary-4: >-
  --model.block sequential --model.time_conditioning false --model.solver.method euler
  --model.depth 4 --model.weight_sets 4
ordinary-2: >-
  --model.block sequential --model.time_conditioning false --model.solver.method euler
  --model.depth 2 --model.weight_sets 2
one-layer: >-
  --model.block sequential --model.time_conditioning false --model.solver.method euler
  --model.depth 1
