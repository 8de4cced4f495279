# The shape of GPT-2 small, for one GPU. It has not been run.
model:
  class_path: LanguageModeling
  init_args:
    dim: 768
    heads: 12
    depth: 12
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
  init_args: {tokenizer: bpe, vocab_size: 50000, context: 1024, batch_size: 16}
trainer:
  max_steps: 40000
  precision: bf16-mixed
