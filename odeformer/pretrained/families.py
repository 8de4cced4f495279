"""The families that convert. Each is a table from our names to theirs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from odeformer.errors import UsageError
from odeformer.inputs.images import as_size
from odeformer.models.base import Model
from odeformer.models.image import ImageClassifier
from odeformer.models.language import LanguageModel

ACTIVATIONS = {  # theirs: ours
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family of Pre-LN transformers. Weights go by their names in the file, without `prefix`.

    Attributes:
        options: The values that we reproduce, for each option that changes the result.
        activation: The option that names the MLP's activation.
        settings: Our model's settings from their config, beside width, heads and depth.
        outer: The start of a weight's name outside the layers, ours to theirs.
        layer: The same within a layer, under `layers`. Several of theirs are joined.
        transposed: Whether the layers store their matrices as (in, out).
        zeros: From their config, a pattern of the weights that it leaves out, which are zeros.
        buffers: A pattern of what files may hold besides weights.
        tied: Weights that a file may hold a second time, with the name of the first.
    """

    model: type[Model]
    architectures: tuple[str, ...]
    options: Mapping[str, tuple[Any, ...]]
    activation: str
    settings: Callable[[Any], dict[str, Any]]
    prefix: str
    outer: Mapping[str, str]
    layers: str
    layer: Mapping[str, str | tuple[str, ...]]
    transposed: bool = False
    zeros: Callable[[Any], str] = lambda config: ""
    buffers: str = ""
    tied: tuple[tuple[str, str], ...] = ()


GPT2 = Family(
    model=LanguageModel,
    architectures=("GPT2LMHeadModel", "GPT2Model"),
    options={
        "add_cross_attention": (False,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "scale_attn_weights": (True,),
        "tie_word_embeddings": (True,),
    },
    activation="activation_function",
    settings=lambda config: {
        "vocab_size": config.vocab_size,
        "context": config.n_positions,
        "mlp_ratio": (config.n_inner or 4 * config.n_embd) / config.n_embd,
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
    buffers=r"h\.\d+\.attn\.(masked_)?bias",
    tied=(("lm_head.weight", "wte.weight"),),
)

VIT = Family(
    model=ImageClassifier,
    architectures=("ViTForImageClassification",),
    options={"problem_type": (None, "single_label_classification")},
    activation="hidden_act",
    settings=lambda config: {
        "num_classes": config.num_labels,
        "image_size": config.image_size,
        "channels": config.num_channels,
        "tokenizer": "patch",
        "patch_size": _square_patch(config),
        "mlp_ratio": config.intermediate_size / config.hidden_size,
        "norm_eps": config.layer_norm_eps,
    },
    prefix="vit.",
    outer={
        "tokens.project.": "embeddings.patch_embeddings.projection.",
        "tokens.class_token": "embeddings.cls_token",
        "positions": "embeddings.position_embeddings",
        "norm.": "layernorm.",
        "head.": "classifier.",
    },
    layers="encoder.layer.{}.",
    layer={
        "attention_norm.": "layernorm_before.",
        "attention.qkv.": tuple(f"attention.attention.{n}." for n in ("query", "key", "value")),
        "attention.out.": "attention.output.dense.",
        "mlp_norm.": "layernorm_after.",
        "mlp.up.": "intermediate.dense.",
        "mlp.down.": "output.dense.",
    },
    zeros=lambda config: "" if config.qkv_bias else r".*\.(query|key|value)\.bias",
)

FAMILIES = {"gpt2": GPT2, "vit": VIT}  # by `model_type`


def _square_patch(config: Any) -> int:
    (height, width), sides = as_size(config.patch_size), as_size(config.image_size)
    if height != width or any(side % height for side in sides):
        raise UsageError(
            f"patch_size={config.patch_size} is not supported with image_size={config.image_size}: "
            "the patches must be square and tile the image."
        )
    return height
