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
    state: observed
    lr: 0.005
    weight_decay: 0.0
    schema:
      dates: false
      month_day: null
      date_format: null
      time_column: t
      series_column: id
      object_column: body
      label_column: null
      targets:
      - x
      - y
      - z
      - vx
      - vy
      - vz
      inputs:
      - charge
      history: 0.8
      horizon: 0.30000000000000004
      spacing: 0.1
      bin: 0.1
      season: null
      means:
      - 0.22403174603174605
      - -0.11831746031746031
      - -0.7480238095238096
      - 0.14465079365079364
      - -0.07615079365079364
      - 0.0086904761904762
      - 0.0
      scales:
      - 0.4368064286787073
      - 1.0430502860451873
      - 0.7753663800053692
      - 0.5374970995486205
      - 0.48148892860831805
      - 0.74692464149205
      - 1.0
      paces:
      - 0.09485513630984035
      - 0.042647352604633884
      - 0.049600207495541684
      - 0.3839245523494527
      - 0.4122628542544868
      - 0.5314458486830159
      weights:
      - 1.0
      - 1.0
      - 1.0
      - 1.0
      - 1.0
      - 1.0
      constant_inputs:
      - charge
      readings: 756
      complete: true
      scaling: global
    dim: 8
    heads: 2
    depth: 2
    dropout: 0.0
    rates:
      x: vx
    vectors:
    - - x
      - y
      - z
    - - vx
      - vy
      - vz
    optimizer: adamw
    schedule: linear
    ema: null
    warmup: 0.05
    clip: 1.0
    solver:
      method: bosh3
      steps: null
      rtol: 1.0e-06
      atol: 0.01
      per_sample: true
      min_step: 0.04
      resolution: null
      max_nfe: 1000000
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
    path: inputs/bodies.csv
    time_column: null
    series_column: null
    object_column: body
    inputs:
    - charge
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
