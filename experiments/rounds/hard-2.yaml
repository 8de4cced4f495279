# The second stage: give it --init with the run of hard-1.yaml.
model:
  class_path: Reasoning
  init_args:
    rounds: 32
    linger: 0
    hold: 0
    jitter: 0
    lr: 0.0005
    warmup: 50
    test_rounds: 512
    patience: 32
    confidence: 0.98
data:
  class_path: Sudoku
  init_args:
    shown: 0.1
trainer:
  max_steps: 4500
  val_check_interval: 4500
  check_val_every_n_epoch: null
  limit_val_batches: 2
