model:
  class_path: LanguageModeling
  init_args: {dim: 96, heads: 3}
data:
  class_path: TextCorpus
  init_args: {tokenizer: char, context: 64, batch_size: 12}
trainer:
  max_steps: 2000
  val_check_interval: 1000
