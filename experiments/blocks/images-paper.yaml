# The shape of DeiT-Ti, for one GPU. It has not been run.
model:
  class_path: ImageClassification
  init_args:
    tokenizer: patch
    patch_size: 16
    dim: 192
    heads: 3
    depth: 12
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
  init_args: {image_size: 224, batch_size: 256, shift: 28, flip: true}
trainer:
  max_epochs: 300
  precision: bf16-mixed
