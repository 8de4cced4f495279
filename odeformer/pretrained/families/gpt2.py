"""GPT-2."""

from odeformer.models.language import LanguageModel
from odeformer.pretrained.family import ACTIVATIONS, Family, Head, text_sizes

_HEAD = Head(LanguageModel, {"head.tokens": "lm_head.weight"})

GPT2 = Family(
    heads={"GPT2LMHeadModel": _HEAD, "GPT2Model": _HEAD},
    options={
        "activation_function": tuple(ACTIVATIONS),
        "is_causal": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "scale_attn_weights": (True,),
    },
    known="layer_norm_epsilon n_ctx n_embd n_head n_inner n_layer n_positions n_special "
    "predict_special_tokens reorder_and_upcast_attn",
    settings=lambda config: {
        **text_sizes(config),
        "mlp_ratio": (config.n_inner or 4 * config.n_embd) / config.n_embd,
        "activation": ACTIVATIONS[config.activation_function],
        "norm_eps": config.layer_norm_epsilon,
    },
    prefix="transformer.",
    outer={"embedding.tokens": "wte.weight", "embedding.positions": "wpe.weight", "norm.": "ln_f."},
    layers="h.{}.",
    layer={
        "attention_norm.": "ln_1.",
        "attention.qkv.": "attn.c_attn.",
        "attention.out.": "attn.c_proj.",
        "mlp_norm.": "ln_2.",
        "mlp.up.": "mlp.c_fc.",
        "mlp.down.": "mlp.c_proj.",
    },
    transposed=True,
    spare=r"h\.\d+\.attn\.(masked_)?bias",
)
