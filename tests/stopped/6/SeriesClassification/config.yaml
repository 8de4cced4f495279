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
  class_path: SeriesClassification
  init_args:
    metric: null
    class_weights: null
    schema:
      dates: false
      month_day: null
      date_format: null
      time_column: hours
      series_column: id
      object_column: null
      label_column: sick
      targets:
      - fever
      - pulse
      inputs: []
      history: 9.804
      horizon: 0.0
      spacing: 0.409449
      bin: 0.8170000000000001
      season: null
      means:
      - 37.01954022988506
      - 78.25
      scales:
      - 0.9892187885396975
      - 9.728592385536643
      paces:
      - 9.53938771569844
      - 1.9638083134886164
      weights:
      - 1.5271409880307136
      - 1.0
      constant_inputs: []
      readings: 240
      complete: false
      scaling: global
    dim: 8
    heads: 2
    depth: 2
    dropout: 0.0
    num_classes: 2
    labels: classes
    label_mean: 0.0
    label_scale: 1.0
    lr: 0.002
    optimizer: adamw
    schedule: linear
    ema: null
    weight_decay: 0.05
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
    path: inputs/patients.csv
    time_column: null
    series_column: null
    object_column: null
    inputs: null
    targets: null
    history: null
    horizon: null
    valid_from: null
    test_from: null
    label_column: sick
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
