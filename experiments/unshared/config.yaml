# Eight layers with their own weights, on Tiny Shakespeare.
model:
  class_path: LanguageModeling
  init_args: {dim: 64, heads: 2, depth: 8, weight_sets: 8}
data:
  class_path: TextCorpus
  init_args: {tokenizer: char, context: 64, batch_size: 12}
trainer:
  max_steps: 2000
  val_check_interval: 1000
