"""Llama, which SmolLM2 also is, and Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from odeformer.pretrained.family import LAST_TOKEN, Family, Head, Settings, text_labels, text_sizes
from odeformer.pretrained.options import Options, unsupported
from odeformer.tasks.text.classification.model import TextClassifier
from odeformer.tasks.text.language.model import LanguageModel
from odeformer.transformer.scaling import SCALINGS, check_scaling

_CLASSES = Head(TextClassifier, {"head.": "score."}, text_labels)
_BARE = Head(TextClassifier, {}, lambda config: LAST_TOKEN | {"num_classes": 0})
_OPTIONS = Options(
    applied="head_dim num_key_value_heads rms_norm_eps rope_parameters sliding_window",
    harmless="pretraining_tp",
    only={"hidden_act": ("silu", "swish"), "is_causal": (True,), "rope_interleaved": (False,)},
)
_ROTARY = Options(
    applied="*",  # or else read by no kind that we take
    only={
        "rope_type": ("default", *SCALINGS),
        "partial_rotary_factor": (1,),
        "mscale_all_dim": (0,),
        "truncate": (True,),
    },
)


def _rotary(config: Any) -> Settings:
    given = {key: value for key, value in config.rope_parameters.items() if value is not None}
    _ROTARY.check(given, "rope_parameters")
    if (kind := given["rope_type"]) == "default":
        return {"rotary": given["rope_theta"]}
    read = ("rope_type", *signature(SCALINGS[kind]).parameters)
    scaling = {key: value for key, value in given.items() if key in read}
    check_scaling("rope_parameters", scaling)
    return {"rotary": given["rope_theta"], "rotary_scaling": scaling}


def _context(config: Any) -> Settings:
    """A config with scaled positions may still state the length from before."""
    stated, rope = config.max_position_embeddings, config.rope_parameters
    before = rope.get("original_max_position_embeddings") or stated
    longest = max(stated, int(before * (rope.get("factor") or 1)))
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    if window is None or window >= longest or kinds == {"full_attention"}:
        return {"context": longest, "sliding": False}
    if kinds != {"sliding_attention"}:
        raise unsupported("sliding_window", window, "Its layer_types must all be the same.")
    return {"context": window, "sliding": True}


def _family(name: str, options: Options, biases: Mapping[str, str], **fixed: Any) -> Family:
    def settings(config: Any) -> Settings:
        return {
            **text_sizes(config),
            **_rotary(config),
            **_context(config),
            "kv_heads": config.num_key_value_heads,
            "head_dim": getattr(config, "head_dim", None),
            "mlp_ratio": config.intermediate_size / config.hidden_size,
            "activation": "swiglu",
            "norm": "rms",
            "end_norm": "rms",
            "norm_eps": config.rms_norm_eps,
            "bias": any(getattr(config, option) for option in biases),
            **fixed,
        }

    return Family(
        heads={
            f"{name}ForCausalLM": Head(LanguageModel, {"head.tokens": "lm_head.weight"}),
            f"{name}ForSequenceClassification": _CLASSES,
            f"{name}Model": _BARE,
        },
        classifier=LAST_TOKEN,
        options=_OPTIONS | options,
        settings=settings,
        outer={"embedding.tokens": "embed_tokens.weight", "norm.": "norm."},
        layers="layers.{}.",
        layer={
            "attention_norm.": "input_layernorm.",
            "attention.qkv.": "self_attn.q_proj. self_attn.k_proj. self_attn.v_proj.",
            "attention.q_norm.": "self_attn.q_norm.",
            "attention.k_norm.": "self_attn.k_norm.",
            "attention.out.": "self_attn.o_proj.",
            "mlp_norm.": "post_attention_layernorm.",
            "mlp.up.": "mlp.gate_proj. mlp.up_proj.",
            "mlp.down.": "mlp.down_proj.",
        },
        optional_biases=biases,
    )


_ALIKE = Options(only={"layer_types": (None,)})
_QWEN = Options(applied="layer_types max_window_layers use_sliding_window")
LLAMA = _family(
    "Llama",
    _ALIKE | Options(applied="attention_bias mlp_bias", only={"sliding_window": (None,)}),
    {"attention_bias": r"attention\.\w+\.bias", "mlp_bias": r"mlp\.\w+\.bias"},
)
MISTRAL = _family("Mistral", _ALIKE, {})
QWEN2 = _family("Qwen2", _QWEN, {}, bias="qkv")
QWEN3 = _family("Qwen3", _QWEN | Options(only={"attention_bias": (False,)}), {}, qk_norm=True)
