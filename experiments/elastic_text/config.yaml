model:
  class_path: LanguageModeling
  init_args: {dim: 64, heads: 2, depth: 6}
data:
  class_path: TextCorpus
  init_args: {tokenizer: char, context: 64, batch_size: 16}
trainer:
  max_steps: 1000
