# odeformer fit --config experiments/multi30k/config.yaml --data.path multi30k --out runs/multi30k
recipe: classic
model:
  class_path: Translation
  init_args:
    block: macaron
    mlp_ratio: 2
data:
  class_path: ParallelText
  init_args:
    source: en
    target: de
trainer:
  max_epochs: 4
