model:
  class_path: Reasoning
  init_args:
    dim: 96
    heads: 3
    activation: relu2
    rounds: 24
    linger: 0.2
    jitter: 0.3
    lr: 0.004
    warmup: 200
    patience: 24
    confidence: 0.98
data:
  class_path: Sudoku
  init_args:
    shown: 0.2
trainer:
  max_steps: 16000
  val_check_interval: 4000
  check_val_every_n_epoch: null
