# The shape of the base Transformer, for one GPU. It has not been run.
model:
  class_path: Translation
  init_args:
    dim: 512
    heads: 8
    dropout: 0.1
    depth: 6
    warmup: 4000
    # The classic block and optimiser:
    activation: gelu
    zero_init: false
    rotary: null
    convolution: null
    optimizer: adamw
    schedule: cosine
    lr: 0.003
data:
  class_path: ParallelText
  init_args: {source: en, target: de, vocab_size: 32000, batch_size: 256}
trainer:
  max_steps: 100000
  precision: bf16-mixed
