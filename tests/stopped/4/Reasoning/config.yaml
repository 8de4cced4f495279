trainer:
  max_steps: 6
  val_check_interval: 3
  check_val_every_n_epoch: null
  accelerator: cpu
  callbacks:
    class_path: __main__.Kill
model:
  class_path: Reasoning
  init_args:
    vocab_size: 3
    num_classes: 2
    rounds: 2
    linger: 0.5
    dim: 8
    heads: 2
    depth: 2
    mlp_ratio: 1.0
    rotary: auto
    convolution: auto
    lr: 0.005
    optimizer: muon
    schedule: linear
    weight_decay: 0.1
    plain: false
    entry_norm: null
    end_norm: layer
    end_norm_eps: null
    pretrained: null
    grid:
    - 3
    - 3
    box: null
    test_rounds: 2
    confidence: 0.9
    patience: null
    noise: 1.5
    boldness: 2.0
    block: parallel
    weight_sets: 1
    basis: piecewise
    time_conditioning: true
    sandwich: 0
    dropout: 0.0
    activation: gelu
    norm: layer
    norm_eps: 1.0e-05
    rotary_scaling: null
    kv_heads: null
    head_dim: null
    qk_norm: false
    bias: null
    layer_scale: false
    zero_init: false
    lora: null
    freeze: false
    frozen_dtype: null
    ema: null
    warmup: 0.05
    clip: 1.0
    solver:
      method: euler
      steps: null
      rtol: null
      atol: null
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
  class_path: Puzzles
  init_args:
    path: inputs/grids.csv
    input_column: null
    target_column: null
    symbols: characters
    grid:
    - 3
    - 3
    batch_size: 4
    encoding: utf-8
    header: null
    separator: null
    quotes: null
    sheet: null
seed_everything: 0
