model:
  class_path: Reasoning
  init_args:
    answers: searched
    dim: 96
    heads: 3
    activation: relu2
    rounds: 20
    lr: 0.004
    warmup: 100
data:
  class_path: Sudoku
  init_args:
    shown: 0.05
trainer:
  max_steps: 24000
  val_check_interval: 24000
  check_val_every_n_epoch: null
