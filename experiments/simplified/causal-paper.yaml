# The shape of He and Hofmann's causal model, for one GPU. It has not been run.
recipe: classic
model:
  class_path: LanguageModeling
  init_args: {dim: 768, heads: 12, depth: 18}
data:
  class_path: TextCorpus
  init_args: {tokenizer: bpe, vocab_size: 50000, context: 128, batch_size: 128}
trainer:
  max_steps: 40000
  precision: bf16-mixed
