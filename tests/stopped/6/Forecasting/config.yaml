format_version: 6
seed_everything: 0
trainer:
  max_steps: 6
  val_check_interval: 3
  check_val_every_n_epoch: null
  accelerator: cpu
  callbacks:
    class_path: __main__.Kill
model:
  class_path: Forecasting
  init_args:
    state: hidden
    lr: 0.003
    weight_decay: 0.5
    schema:
      dates: false
      month_day: null
      date_format: null
      time_column: t
      series_column: null
      object_column: null
      label_column: null
      targets:
      - level
      inputs:
      - pump
      history: 16.0
      horizon: 10.0
      spacing: 1.0
      bin: 1.0
      season: null
      means:
      - 2.419171428571429
      - 0.5
      scales:
      - 1.1790624237858118
      - 0.35456210417116735
      paces:
      - 0.20927952431569563
      weights:
      - 1.0
      constant_inputs: []
      readings: 70
      complete: true
      scaling: window
    dim: 8
    heads: 2
    depth: 2
    dropout: 0.0
    rates: null
    vectors: null
    optimizer: adamw
    schedule: linear
    ema: null
    warmup: 0.05
    clip: 1.0
    solver:
      method: euler
      steps: null
      rtol: null
      atol: null
      per_sample: false
      min_step: null
      resolution: null
      max_nfe: 10000
      gradient: checkpoint
      checkpoints: 2
      backend: auto
    elastic_steps: null
    kinetic: 0.0
    watch: true
    compile: false
data:
  class_path: Series
  init_args:
    path: inputs/tank.csv
    time_column: null
    series_column: null
    object_column: null
    inputs:
    - pump
    targets: null
    history: null
    horizon: null
    valid_from: null
    test_from: null
    label_column: null
    labels: null
    scaling: null
    date_format: null
    decimal: null
    batch_size: 4
    encoding: utf-8
    header: null
    separator: null
    quotes: null
    sheet: null
    formats: true
