model:
  class_path: Reasoning
  init_args:
    reach: near
    rounds: 32
    jitter: 0.3
    lr: 0.006
data:
  class_path: Puzzles
  init_args:
    grid: [30, 30]
    batch_size: 4
trainer:
  max_steps: 9000
  val_check_interval: 3000
  check_val_every_n_epoch: null
