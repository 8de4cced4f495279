# odeformer fit --config experiments/ptb/config.yaml --data.path ptb --out runs/ptb
model:
  class_path: LanguageModeling
  init_args:
    tied_head: true # a head of its own would be most of the model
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
