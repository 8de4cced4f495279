"""GPT-2."""

from odeformer.pretrained.family import (
    ACTIVATIONS,
    LAST_TOKEN,
    Family,
    Head,
    text_labels,
    text_sizes,
)
from odeformer.pretrained.options import Options
from odeformer.tasks.text.classification.model import TextClassifier
from odeformer.tasks.text.language.model import LanguageModel

_HEAD = Head(LanguageModel, {"head.tokens": "lm_head.weight"})
_CLASSES = Head(TextClassifier, {"head.": "score."}, text_labels)

GPT2 = Family(
    heads={"GPT2LMHeadModel": _HEAD, "GPT2Model": _HEAD, "GPT2ForSequenceClassification": _CLASSES},
    classifier=LAST_TOKEN,
    options=Options(
        applied="layer_norm_epsilon n_embd n_head n_inner n_layer n_positions",
        harmless="reorder_and_upcast_attn summary_*",
        only={
            **dict.fromkeys(("add_cross_attention", "scale_attn_by_inverse_layer_idx"), (False,)),
            **dict.fromkeys(("is_causal", "scale_attn_weights"), (True,)),
            "activation_function": tuple(ACTIVATIONS),
        },
    ),
    settings=lambda config: {
        **text_sizes(config),
        "mlp_ratio": (config.n_inner or 4 * config.n_embd) / config.n_embd,
        "activation": ACTIVATIONS[config.activation_function],
        "norm_eps": config.layer_norm_epsilon,
    },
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
)
