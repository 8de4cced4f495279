# odeformer fit --config experiments/masked/config.yaml --data.path input.txt --out runs/masked
model:
  class_path: MaskedLanguageModeling
data:
  class_path: TextCorpus
trainer:
  max_steps: 1000
