model:
  class_path: Translation
  init_args:
    dim: 64
    heads: 4
    mlp_ratio: 2
    dropout: 0
    depth: 2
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
  init_args: {source: en, target: de, vocab_size: 2000, batch_size: 32}
trainer:
  max_epochs: 1
  limit_val_batches: 16
