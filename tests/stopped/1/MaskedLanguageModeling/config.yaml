trainer:
  max_steps: 6
  val_check_interval: 3
  check_val_every_n_epoch: null
  accelerator: cpu
  callbacks:
    class_path: __main__.Kill
model:
  class_path: MaskedLanguageModeling
  init_args:
    vocab_size: 19
    context: 8
    mask_id: 17
    dim: 8
    heads: 2
    depth: 2
    lr: 0.002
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
  class_path: TextCorpus
  init_args:
    path: inputs/corpus.txt
    tokenizer: null
    vocab_size: 4000
    context: 8
    batch_size: 64
    encoding: utf-8
seed_everything: 0
