model:
  class_path: ImageClassification
  init_args:
    tokenizer: patch
    patch_size: 8
    dim: 48
    heads: 2
    mlp_ratio: 2
    depth: 4
    # The classic block and optimiser:
    activation: gelu
    zero_init: false
    rotary: null
    convolution: null
    optimizer: adamw
    schedule: cosine
    lr: 0.002
data:
  class_path: experiments.claims.cifar.Cifar
  init_args: {batch_size: 64}
trainer:
  max_epochs: 1
