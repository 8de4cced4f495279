# The first stage of the recipe for puzzles with 25 clues.
model:
  class_path: Reasoning
  init_args:
    dim: 96
    heads: 3
    activation: relu2
    rounds: 32
    linger: 0
    hold: 0
    jitter: 0
    # A model that is never asked to rest goes on guessing.
    settle: null
    doubts: null
    test_rounds: 64
    time_conditioning: true
    zero_init: false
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
