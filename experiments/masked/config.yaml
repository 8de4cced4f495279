# odeformer fit --config experiments/masked/config.yaml --data.path input.txt --out runs/masked
recipe: classic
model:
  class_path: MaskedLanguageModeling
data:
  class_path: TextCorpus
trainer:
  max_steps: 2000
