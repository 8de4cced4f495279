# odeformer fit --config experiments/elastic_text/config.yaml --data.path input.txt --out runs/elastic_text
recipe: classic
model:
  class_path: LanguageModeling
  init_args:
    dim: 64
    heads: 4
    depth: 6
data:
  class_path: TextCorpus
  init_args:
    tokenizer: char
    context: 64
    batch_size: 16
trainer:
  max_steps: 1000
