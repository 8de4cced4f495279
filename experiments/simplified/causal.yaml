model:
  class_path: LanguageModeling
  init_args:
    dim: 48
    heads: 2
    depth: 6
    # The classic block and optimiser:
    activation: gelu
    zero_init: false
    rotary: null
    convolution: null
    tied_head: true
    optimizer: adamw
    schedule: cosine
    lr: 0.002
data:
  class_path: TextCorpus
  init_args: {tokenizer: char, context: 32, batch_size: 16}
trainer:
  max_steps: 600
  limit_val_batches: 60
  limit_test_batches: 150
