trainer:
  max_steps: 6
  val_check_interval: 3
  check_val_every_n_epoch: null
  accelerator: cpu
model:
  class_path: Translation
  init_args:
    vocab_size: 24
    context: 28
    end_id: 23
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
    norm_eps: 0.01
    plain: false
    weight_decay: 0.05
    warmup: 0.05
    clip: 1.0
    solver:
      method: euler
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
  class_path: ParallelText
  init_args:
    path: inputs/pairs
    source: null
    target: null
    tokenizer: char
    vocab_size: 6000
    context: 28
    batch_size: 2
    encoding: utf-8
seed_everything: 0
