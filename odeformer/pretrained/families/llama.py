"""Llama, which SmolLM2 also is, and Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any

from odeformer.fields.scaling import SCALINGS, check_scaling
from odeformer.models.language import LanguageModel
from odeformer.models.text import TextClassifier
from odeformer.pretrained.family import Family, Head, Settings, text_labels, text_sizes, unsupported

_ATTENTION = {"attention_bias": r".*\.self_attn\.\w+\.bias"}
_MLP = {"mlp_bias": r".*\.mlp\.\w+\.bias"}
_LAST = {"causal": True, "pooling": "last"}


def _rotary(config: Any) -> Settings:
    scaling = {key: value for key, value in config.rope_parameters.items() if value is not None}
    base, kind = scaling.pop("rope_theta"), scaling.get("rope_type", "default")
    if (share := scaling.pop("partial_rotary_factor", 1)) != 1:
        raise unsupported("partial_rotary_factor", share, "All of a head must rotate.")
    if kind == "default":
        return {"rotary": base}
    if kind not in SCALINGS:
        raise unsupported("rope_type", kind, f"It must be default, {', '.join(SCALINGS)}.")
    unread = ("type", *["original_max_position_embeddings"] * (kind == "linear"))
    scaling = {key: value for key, value in scaling.items() if key not in unread}
    check_scaling("rope_parameters", scaling)
    return {"rotary": base, "rotary_scaling": scaling}


def _context(config: Any) -> int:
    """With rotary positions our context is a sliding window, the same for every layer."""
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ())
    if window is None or window >= config.max_position_embeddings or kinds == {"full_attention"}:
        return config.max_position_embeddings
    if kinds - {"sliding_attention"}:
        raise unsupported("sliding_window", window, "Its layer_types must all be the same.")
    return window


def _family(
    name: str, zeros: Mapping[str, str], known: str, options: Mapping[str, Any], **fixed: Any
) -> Family:
    def settings(config: Any) -> Settings:
        return {
            **text_sizes(config),
            **_rotary(config),
            "context": _context(config),
            "kv_heads": config.num_key_value_heads,
            "head_dim": getattr(config, "head_dim", None),
            "mlp_ratio": config.intermediate_size / config.hidden_size,
            "activation": "swiglu",
            "norm": "rms",
            "end_norm": "rms",
            "norm_eps": config.rms_norm_eps,
            "bias": any(getattr(config, option) for option in zeros),
            **fixed,
        }

    return Family(
        heads={
            f"{name}ForCausalLM": Head(LanguageModel, {"head.tokens": "lm_head.weight"}),
            f"{name}ForSequenceClassification": Head(
                TextClassifier, {"head.": "score."}, text_labels
            ),
            f"{name}Model": Head(
                TextClassifier, {}, lambda config: _LAST | {"num_classes": 0}, bare=True
            ),
        },
        classifier=_LAST,
        options={
            "hidden_act": ("silu", "swish"),
            "is_causal": (True,),
            "rope_interleaved": (False,),
            **options,
        },
        known="head_dim is_llama_config num_key_value_heads partial_rotary_factor pretraining_tp "
        f"rms_norm_eps rope_parameters rope_scaling rope_theta {known}",
        settings=settings,
        prefix="model.",
        outer={"embedding.tokens": "embed_tokens.weight", "norm.": "norm."},
        layers="layers.{}.",
        layer={
            "attention_norm.": "input_layernorm.",
            "attention.qkv.": tuple(f"self_attn.{part}_proj." for part in "qkv"),
            "attention.q_norm.": "self_attn.q_norm.",
            "attention.k_norm.": "self_attn.k_norm.",
            "attention.out.": "self_attn.o_proj.",
            "mlp_norm.": "post_attention_layernorm.",
            "mlp.up.": ("mlp.gate_proj.", "mlp.up_proj."),
            "mlp.down.": "mlp.down_proj.",
        },
        zeros=zeros,
        spare=r".*rotary_emb\.inv_freq",
    )


_QWEN = "layer_types max_window_layers sliding_window use_mrope use_sliding_window"
LLAMA = _family("Llama", _ATTENTION | _MLP, "", {"sliding_window": (None,), "layer_types": (None,)})
MISTRAL = _family("Mistral", {}, "sliding_window", {"layer_types": (None,)})
QWEN2 = _family("Qwen2", {}, _QWEN, {}, bias="qkv")
QWEN3 = _family("Qwen3", {}, _QWEN, {"attention_bias": (False,)}, qk_norm=True)
