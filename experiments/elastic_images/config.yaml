# odeformer fit --config experiments/elastic_images/config.yaml --out runs/elastic_images
recipe: classic
model:
  class_path: ImageClassification
  init_args:
    dim: 64
    heads: 2
    depth: 4
    mlp_ratio: 2
    lr: 0.003
data:
  class_path: FashionMNIST
  init_args:
    shift: 0 # so short a run does not overfit
    flip: false
trainer:
  max_epochs: 2
