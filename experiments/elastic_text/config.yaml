# odeformer fit --config experiments/elastic_text/config.yaml --data.path input.txt --out runs/elastic_text
model:
  class_path: LanguageModeling
  init_args:
    dim: 64
    heads: 4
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
  init_args:
    tokenizer: char
    context: 64
    batch_size: 16
trainer:
  max_steps: 1000
