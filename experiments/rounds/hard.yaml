# odeformer fit --config experiments/rounds/hard.yaml --data.path FOLDER --out runs/hard
model:
  class_path: Reasoning
  init_args:
    dim: 96
    heads: 3
    activation: relu2
    rounds: 32
    linger: 0
    lr: 0.004
    warmup: 200
data:
  class_path: Sudoku
  init_args:
    shown: 0.25
trainer:
  max_steps: 16000
  val_check_interval: 8000
  check_val_every_n_epoch: null
