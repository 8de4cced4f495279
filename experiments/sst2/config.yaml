# odeformer fit --config experiments/sst2/config.yaml --data.path sst2 --out runs/sst2
model:
  class_path: TextClassification
data:
  class_path: LabelledText
trainer:
  max_epochs: 4
