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
      dates: true
      month_day: null
      date_format: '%Y-%m-%d %H:%M:%S'
      time_column: date
      series_column: null
      object_column: null
      label_column: null
      targets:
      - a
      - b
      inputs: []
      history: 288000.0
      horizon: 86400.0
      spacing: 7200.0
      bin: 7200.0
      season: 86400.0
      means:
      - 4.995518518518519
      - 0.006166666666666655
      scales:
      - 0.699455257371386
      - 1.4127325275665046
      paces:
      - 0.46987166390397567
      - 0.4728491294421236
      weights:
      - 1.0
      - 1.0
      constant_inputs: []
      readings: 216
      complete: true
      scaling: global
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
    path: inputs/waves.csv
    time_column: null
    series_column: null
    object_column: null
    inputs: null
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
