# odeformer convert distilbert/distilbert-base-uncased --out runs/distilbert
# python -m experiments.run sst2_pretrained --init runs/distilbert --data.path sst2
model:
  class_path: TextClassification
  init_args: {lr: 0.00005}
data:
  class_path: LabelledText
  init_args: {batch_size: 32}
trainer:
  max_epochs: 1
  precision: bf16-mixed # on a processor without bf16, 32 is faster
