# odeformer fit --config experiments/ptb/config.yaml --data.path ptb --out runs/ptb
recipe: classic
model:
  class_path: LanguageModeling
  init_args:
    solver:
      method: leapfrog
      gradient: reversible
data:
  class_path: TextCorpus
  init_args:
    tokenizer: bpe
    vocab_size: 4000
    batch_size: 16
trainer:
  max_epochs: 1
