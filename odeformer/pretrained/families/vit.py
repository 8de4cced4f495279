"""ViT and DINOv2."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from odeformer.files.images import as_size
from odeformer.pretrained.family import ACTIVATIONS, Family, Head, Settings, Weights
from odeformer.pretrained.options import Options, unsupported
from odeformer.tasks.images.model import ImageClassifier

_POSITIONS = "embeddings.position_embeddings"
_BARE = Head(
    ImageClassifier,
    {"head.project.": "pooler.dense."},
    lambda config: {"num_classes": 0},
    pooler=lambda config: {"pooler_width": config.pooler_output_size},
)
_CLASSES = Head(ImageClassifier, {"head.": "classifier."}, lambda c: {"num_classes": c.num_labels})
_MATRICES = {
    "attention.qkv.": "attention.q_proj. attention.k_proj. attention.v_proj.",
    "attention.out.": "attention.o_proj.",
    "mlp.up.": "mlp.fc1. mlp.gate_proj. mlp.up_proj.",
    "mlp.down.": "mlp.fc2. mlp.down_proj.",
}


def _body(config: Any, hidden: int) -> Settings:
    (height, width), sides = as_size(config.patch_size), as_size(config.image_size)
    if height != width or any(side % height for side in sides):
        reason = f"The patches must be square and tile image_size={config.image_size}."
        raise unsupported("patch_size", config.patch_size, reason)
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
    options=Options(
        applied="head_dim image_size layer_norm_eps num_channels patch_size pooler_* qkv_bias",
        harmless="encoder_stride",
        only={
            "hidden_act": tuple(ACTIVATIONS),
            "is_causal": (False,),
            "problem_type": (None, "single_label_classification"),
        },
    ),
    settings=lambda config: _body(config, config.intermediate_size),
    outer={
        "tokens.project.": "embeddings.patch_embeddings.projection.",
        "tokens.class_token": "embeddings.cls_token",
        "positions": _POSITIONS,
        "norm.": "layernorm.",
    },
    layers="layers.{}.",
    layer={**_MATRICES, "attention_norm.": "layernorm_before.", "mlp_norm.": "layernorm_after."},
    optional_biases={"qkv_bias": r"qkv\.bias"},
)


def _dinov2(config: Any) -> Settings:
    hidden = int(config.hidden_size * config.mlp_ratio)
    if not config.use_swiglu_ffn:
        return _body(config, hidden) | {"layer_scale": True}
    hidden = 8 * math.ceil(2 * hidden // 3 / 8)
    return _body(config, hidden) | {"layer_scale": True, "activation": "swiglu"}


def _resample_positions(weights: Weights, config: Any) -> None:
    """It fits them to the size of each picture, and we have just one size."""
    grid = [side // as_size(config.patch_size)[0] for side in as_size(config.image_size)]
    of_class, of_patches = weights[_POSITIONS][:, :1], weights[_POSITIONS][:, 1:]
    side = math.isqrt(of_patches.shape[1])
    if side**2 == of_patches.shape[1] and grid != [side, side]:
        resized = F.interpolate(of_patches.mT.unflatten(2, (side, side)), grid, mode="bicubic")
        weights[_POSITIONS] = torch.cat([of_class, resized.flatten(2).mT], 1)


_DINOV2_OPTIONS = Options(
    applied="mlp_ratio use_swiglu_ffn",
    harmless="drop_path_rate layerscale_value use_mask_token "  # for training
    "apply_layernorm out_features out_indices reshape_hidden_states stage_names",  # for a backbone
)
DINOV2 = replace(
    VIT,
    heads={"Dinov2ForImageClassification": _CLASSES, "Dinov2Model": _BARE},
    classifier={"pool_patches": True},
    options=VIT.options | _DINOV2_OPTIONS,
    settings=_dinov2,
    layers="encoder.layer.{}.",
    layer={
        **_MATRICES,
        "attention_norm.gain": "layer_scale1.lambda1",
        "attention_norm.": "norm1.",
        "mlp_norm.gain": "layer_scale2.lambda1",
        "mlp_norm.": "norm2.",
    },
    fit_positions=_resample_positions,
    any_size=True,
)
