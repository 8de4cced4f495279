model:
  class_path: Reasoning
  init_args:
    reach: near
    dim: 48
    rounds: 40
    jitter: 0.3
    lr: 0.004
    verify: false
data:
  class_path: Puzzles
  init_args:
    grid: [30, 30]
    batch_size: 4
trainer:
  max_steps: 22000
  val_check_interval: 11000
  check_val_every_n_epoch: null
