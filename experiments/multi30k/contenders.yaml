# macaron has two MLPs, so the recipe halves their width; a Pre-LN layer has one at full width.
ode:
ordinary: ordinary --model.mlp_ratio 4 --model.weight_sets 3 --model.dim 92
one-layer: ordinary --model.mlp_ratio 4 --model.depth 1
macaron-layers: ordinary --model.block macaron --model.weight_sets 3 --model.dim 92
one-macaron-layer: ordinary --model.block macaron --model.depth 1
