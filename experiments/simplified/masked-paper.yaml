# The shape of He and Hofmann's BERT, for one GPU. It has not been run.
model:
  class_path: MaskedLanguageModeling
  init_args:
    dim: 768
    heads: 12
    depth: 16
    # The classic block and optimiser:
    activation: gelu
    zero_init: false
    rotary: null
    convolution: null
    optimizer: adamw
    schedule: cosine
    lr: 0.002
data:
  class_path: TextCorpus
  init_args: {tokenizer: bpe, vocab_size: 32768, context: 128, batch_size: 256}
trainer:
  max_steps: 40000
  precision: bf16-mixed
