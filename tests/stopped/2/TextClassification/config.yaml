trainer:
  max_steps: 6
  val_check_interval: 3
  check_val_every_n_epoch: null
  accelerator: cpu
model:
  class_path: TextClassification
  init_args:
    num_classes: 2
    vocab_size: 18
    context: 24
    causal: false
    dim: 8
    heads: 2
    depth: 2
    dropout: 0.0
    lr: 0.01
    block: parallel
    weight_sets: 1
    basis: piecewise
    time_conditioning: true
    sandwich: 0
    mlp_ratio: 1.0
    activation: gelu
    norm: layer
    norm_eps: 1.0e-05
    plain: false
    weight_decay: 0.05
    warmup: 0.05
    clip: 1.0
    solver:
      method: leapfrog
      steps: null
      rtol: null
      atol: null
      resolution: null
      max_nfe: 10000
      gradient: backprop
      backend: auto
    elastic_steps: null
    kinetic: 0.0
    watch: true
    compile: false
data:
  class_path: LabelledText
  init_args:
    path: inputs/table.csv
    text_column: null
    label_column: null
    tokenizer: char
    vocab_size: 8000
    context: 24
    batch_size: 2
    encoding: utf-8
seed_everything: 0
