# odeformer fit --config experiments/fashion_mnist/config.yaml --out runs/fashion
model:
  class_path: ImageClassification
  init_args:
    dim: 64
    heads: 2
    depth: 4
    mlp_ratio: 2
    solver:
      method: leapfrog
      gradient: reversible
data:
  class_path: FashionMNIST
  init_args:
    shift: 0 # so short a run does not overfit
    flip: false
trainer:
  max_epochs: 3
