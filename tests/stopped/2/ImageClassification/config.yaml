trainer:
  max_steps: 6
  val_check_interval: 3
  check_val_every_n_epoch: null
  accelerator: cpu
model:
  class_path: ImageClassification
  init_args:
    num_classes: 2
    image_size:
    - 8
    - 8
    channels: 1
    tokenizer: patch
    patch_size: null
    dim: 8
    heads: 2
    depth: 2
    lr: 0.01
    block: parallel
    weight_sets: 1
    basis: piecewise
    time_conditioning: true
    sandwich: 0
    mlp_ratio: 1.0
    dropout: 0.0
    activation: gelu
    norm: layer
    norm_eps: 1.0e-05
    plain: false
    weight_decay: 0.05
    warmup: 0.05
    clip: 1.0
    solver:
      method: rk4
      steps: null
      rtol: null
      atol: null
      resolution: null
      max_nfe: 10000
      gradient: adjoint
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
    batch_size: 2
    shift: null
    flip: false
seed_everything: 0
