"""ViT and DINOv2."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from odeformer.errors import UsageError
from odeformer.inputs.images import as_size
from odeformer.models.image import ImageClassifier
from odeformer.pretrained.family import ACTIVATIONS, Family, Head, Names, Settings, Weights

_POSITIONS = "embeddings.position_embeddings"
_BARE = Head(ImageClassifier, {}, lambda config: {"num_classes": 0}, bare=True, spare=r"pooler\..*")
_CLASSES = Head(ImageClassifier, {"head.": "classifier."}, lambda c: {"num_classes": c.num_labels})
_ATTENTION: Names = {
    "attention.qkv.": tuple(f"attention.attention.{part}." for part in ("query", "key", "value")),
    "attention.out.": "attention.output.dense.",
}
_RENAMED = {
    r"^layers\.": "encoder.layer.",
    r"\.q_proj\.": ".attention.query.",
    r"\.k_proj\.": ".attention.key.",
    r"\.v_proj\.": ".attention.value.",
    r"\.o_proj\.": ".output.dense.",
}


def _body(config: Any, hidden: int) -> Settings:
    (height, width), sides = as_size(config.patch_size), as_size(config.image_size)
    if height != width or any(side % height for side in sides):
        raise UsageError(
            f"patch_size={config.patch_size} is not supported with image_size={config.image_size}: "
            "the patches must be square and tile the image."
        )
    return {
        "image_size": config.image_size,
        "channels": config.num_channels,
        "tokenizer": "patch",
        "patch_size": height,
        "head_dim": getattr(config, "head_dim", None),
        "mlp_ratio": hidden / config.hidden_size,
        "activation": ACTIVATIONS[config.hidden_act],
        "norm_eps": config.layer_norm_eps,
    }


VIT = Family(
    heads={"ViTForImageClassification": _CLASSES, "ViTModel": _BARE},
    options={
        "hidden_act": tuple(ACTIVATIONS),
        "is_causal": (False,),
        "problem_type": (None, "single_label_classification"),
    },
    known="encoder_stride head_dim image_size layer_norm_eps num_channels patch_size",
    settings=lambda config: _body(config, config.intermediate_size),
    prefix="vit.",
    outer={
        "tokens.project.": "embeddings.patch_embeddings.projection.",
        "tokens.class_token": "embeddings.cls_token",
        "positions": _POSITIONS,
        "norm.": "layernorm.",
    },
    layers="encoder.layer.{}.",
    layer={
        **_ATTENTION,
        "attention_norm.": "layernorm_before.",
        "mlp_norm.": "layernorm_after.",
        "mlp.up.": "intermediate.dense.",
        "mlp.down.": "output.dense.",
    },
    renamed={
        **_RENAMED,
        r"\.mlp\.fc1\.": ".intermediate.dense.",
        r"\.mlp\.fc2\.": ".output.dense.",
    },
    zeros={"qkv_bias": r".*\.(query|key|value)\.bias"},
    spare=r"embeddings\.mask_token",
    depart=lambda weights, config: _batched(weights),
)


def _batched(weights: Weights) -> None:
    for name, weight in weights.items():
        if name.endswith((_POSITIONS, "cls_token")):
            weights[name] = weight.view(1, -1, weight.shape[-1])


def _dinov2(config: Any) -> Settings:
    hidden = int(config.hidden_size * config.mlp_ratio)
    if not config.use_swiglu_ffn:
        return _body(config, hidden) | {"layer_scale": True}
    hidden = 8 * math.ceil(2 * hidden // 3 / 8)
    return _body(config, hidden) | {"layer_scale": True, "activation": "swiglu"}


def _arrive(weights: Weights, config: Any, settings: Settings) -> None:
    """Its positions are fitted to the size of each picture, and ours have just one size."""
    for name in [name for name in weights if ".gate_proj." in name]:
        if (other := name.replace("gate_proj", "up_proj")) in weights:
            parts = weights.pop(name), weights.pop(other)
            weights[name.replace("gate_proj", "fc1")] = torch.cat(parts)
    grid = [side // settings["patch_size"] for side in settings["image_size"]]
    if (table := weights.get(_POSITIONS)) is not None and table.ndim == 3:
        side = math.isqrt(table.shape[1] - 1)
        if side**2 + 1 == table.shape[1] and grid != [side, side]:
            patches = table[:, 1:].float().mT.unflatten(2, (side, side))
            patches = F.interpolate(patches, grid, mode="bicubic").flatten(2).mT
            weights[_POSITIONS] = torch.cat([table[:, :1].float(), patches], 1)


def _depart(weights: Weights, config: Any) -> None:
    _batched(weights)
    for name in list(weights) if config.use_swiglu_ffn else ():
        weights[name.replace("fc1", "weights_in").replace("fc2", "weights_out")] = weights.pop(name)


DINOV2 = replace(
    VIT,
    heads={"Dinov2ForImageClassification": _CLASSES, "Dinov2Model": _BARE},
    classifier={"pool_patches": True},
    known=f"{VIT.known} apply_layernorm drop_path_rate layerscale_value mlp_ratio out_features "
    "out_indices reshape_hidden_states stage_names use_mask_token use_swiglu_ffn",
    settings=_dinov2,
    prefix="dinov2.",
    layer={
        **_ATTENTION,
        "attention_norm.gain": "layer_scale1.lambda1",
        "attention_norm.": "norm1.",
        "mlp_norm.gain": "layer_scale2.lambda1",
        "mlp_norm.": "norm2.",
        "mlp.up.": "mlp.fc1.",
        "mlp.down.": "mlp.fc2.",
    },
    renamed={**_RENAMED, r"\.weights_in\.": ".fc1.", r"\.(weights_out|down_proj)\.": ".fc2."},
    arrive=_arrive,
    depart=_depart,
    any_size=True,
)
