# odeformer fit --config experiments/shakespeare/config.yaml --data.path input.txt --out runs/shakespeare
model:
  class_path: LanguageModeling
data:
  class_path: TextCorpus
  init_args:
    tokenizer: char
    context: 64
    batch_size: 12
trainer:
  max_steps: 2000
