# The shape of He and Hofmann's causal model, for one GPU. It has not been run.
model:
  class_path: LanguageModeling
  init_args:
    dim: 768
    heads: 12
    depth: 18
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
  init_args: {tokenizer: bpe, vocab_size: 50000, context: 128, batch_size: 128}
trainer:
  max_steps: 40000
  precision: bf16-mixed
