model:
  class_path: Reasoning
  init_args:
    answers: searched
    dim: 72
    depth: 10
    heads: 3
    activation: relu2
    rounds: 24
    lr: 0.004
    weight_decay: 0.03
    warmup: 100
data:
  class_path: Sudoku
  init_args:
    shown: 0.05
trainer:
  max_steps: 7000
  val_check_interval: 7000
  check_val_every_n_epoch: null
