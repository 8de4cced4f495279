# odeformer fit --config experiments/shakespeare/config.yaml --data.path input.txt --out runs/shakespeare
recipe: classic
model:
  class_path: LanguageModeling
  init_args:
    dim: 160
    heads: 5
    depth: 4
    lr: 0.004
data:
  class_path: TextCorpus
  init_args:
    tokenizer: char
    context: 64
    batch_size: 12
trainer:
  max_steps: 2000
