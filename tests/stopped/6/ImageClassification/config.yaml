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
  class_path: ImageClassification
  init_args:
    num_classes: 2
    image_size:
    - 8
    - 8
    channels: 1
    metric: null
    class_weights: null
    entry_norm: true
    end_norm: layer
    end_norm_eps: 1.0e-05
    pretrained: false
    tokenizer: conv
    patch_size: null
    centre_pixels: true
    pool_patches: false
    pooler_width: null
    dim: 8
    heads: 2
    depth: 2
    block: parallel
    weight_sets: 1
    basis: piecewise
    time_conditioning: true
    sandwich: 0
    mlp_ratio: 1.0
    dropout: 0.0
    activation: relu2
    norm: layer
    norm_eps: 1.0e-05
    rotary: 10.0
    rotary_scaling: null
    kv_heads: null
    head_dim: null
    qk_norm: false
    bias: null
    layer_scale: false
    zero_init: true
    convolution:
    - 3
    - 3
    edge_kinds: null
    lora: null
    freeze: false
    frozen_dtype: null
    lr: 0.01
    optimizer: muon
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
  class_path: ImageFolder
  init_args:
    path: inputs/photos
    image_size: null
    batch_size: 4
    shift: 0
    flip: false
    white: null
