"""The families that convert, by `model_type`."""

from odeformer.pretrained.families import bert, gpt2, llama, vit

FAMILIES = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.XLM_ROBERTA,
    "distilbert": bert.DISTILBERT,
    "vit": vit.VIT,
    "dinov2": vit.DINOV2,
}
