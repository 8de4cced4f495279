fixed:
kinetic: --model.kinetic 0.1
elastic: --model.elastic_steps [2,10]
elastic-kinetic: --model.elastic_steps [2,10] --model.kinetic 0.1
elastic-kinetic-strong: --model.elastic_steps [2,10] --model.kinetic 0.5
untimed: --model.elastic_steps [2,10] --model.time_conditioning false
untimed-kinetic: --model.elastic_steps [2,10] --model.time_conditioning false --model.kinetic 0.5
untimed-kinetic-strong: --model.elastic_steps [2,10] --model.time_conditioning false --model.kinetic 4
reversible: --model.solver.method leapfrog --model.solver.gradient reversible
adjoint: --model.solver.gradient adjoint --model.solver.method midpoint --model.kinetic 0.1
adjoint-as-backprop: --model.solver.method midpoint --model.kinetic 0.1
adjoint-euler: --model.solver.gradient adjoint --model.solver.method euler --model.kinetic 0.1
ordinary: ordinary --model.weight_sets 6
one-layer: --model.depth 1
one-pre-ln-layer: ordinary --model.depth 1
elastic-kinetic-fast: --model.elastic_steps [2,10] --model.kinetic 0.1 --model.lr 0.008
one-pre-ln-layer-fast: ordinary --model.depth 1 --model.lr 0.008
