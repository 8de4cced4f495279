# odeformer fit --config experiments/elastic_images/config.yaml --out runs/elastic_images
model:
  class_path: ImageClassification
  init_args:
    dim: 64
    heads: 2
    depth: 4
    mlp_ratio: 2
    lr: 0.003
    # The classic block and optimiser:
    activation: gelu
    zero_init: false
    rotary: null
    convolution: null
    optimizer: adamw
    schedule: cosine
data:
  class_path: FashionMNIST
  init_args:
    shift: 0 # so short a run does not overfit
    flip: false
trainer:
  max_epochs: 2
