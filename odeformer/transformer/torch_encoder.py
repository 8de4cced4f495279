"""Reading the settings and weights of an `nn.TransformerEncoder`."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from odeformer.errors import UsageError
from odeformer.transformer.activations import ACTIVATIONS, GATED

_WEIGHTS = {  # torch's prefix: ours
    "self_attn.in_proj_": "attention.qkv.",
    "self_attn.out_proj.": "attention.out.",
    "linear1.": "mlp.up.",
    "linear2.": "mlp.down.",
    "norm1.": "attention_norm.",
    "norm2.": "mlp_norm.",
}


def settings(encoder: nn.TransformerEncoder) -> dict[str, Any]:
    if not isinstance(encoder, nn.TransformerEncoder) or not len(encoder.layers):
        raise UsageError(
            f"from_torch takes an nn.TransformerEncoder with layers, not {type(encoder).__name__}."
        )
    first, *others = [_layer_settings(layer) for layer in encoder.layers]
    if any(other != first for other in others):
        raise UsageError("from_torch needs layers that all have the same settings.")
    depth = len(encoder.layers)
    return first | {"depth": depth, "weight_sets": depth, "time_conditioning": False}


def copy_weights(encoder: nn.TransformerEncoder, model: Any) -> None:
    model.to(next(encoder.parameters()))
    for layer, block in zip(encoder.layers, model.blocks, strict=True):
        source, weights = layer.state_dict(), block.state_dict()
        for theirs, ours in _WEIGHTS.items():
            weights[ours + "weight"] = source[theirs + "weight"]
            if theirs + "bias" in source:  # or ours stays at zero
                weights[ours + "bias"] = source[theirs + "bias"]
        block.load_state_dict(weights)
    if encoder.norm is not None:
        model.final_norm = copy.deepcopy(encoder.norm)


def _layer_settings(layer: Any) -> dict[str, Any]:
    plain = type(layer).forward is nn.TransformerEncoderLayer.forward
    if not plain or {type(layer.norm1), type(layer.norm2)} != {nn.LayerNorm}:
        raise UsageError(
            "from_torch needs unchanged nn.TransformerEncoderLayer layers. Pass another kind of "
            "layer to ODETransformer as block=."
        )
    dim = layer.linear1.in_features
    return {
        "dim": dim,
        "block": "sequential" if layer.norm_first else "post-norm",
        "heads": layer.self_attn.num_heads,
        "mlp_ratio": layer.linear1.out_features / dim,
        "dropout": layer.dropout1.p,
        "activation": _activation_name(layer.activation),
        "norm_eps": layer.norm1.eps,
    }


def _activation_name(activation: Any) -> str:
    """Known by its values, since it may be a function, a module or a lambda."""
    known = [name for name in ACTIVATIONS if name not in GATED]
    probe = F.pad(torch.linspace(-8, 8, 33, dtype=torch.float64), (0, 1), value=100.0)
    if not (isinstance(activation, nn.Module) and list(activation.parameters())):
        for name in known:
            values = activation(probe.clone()), ACTIVATIONS[name](probe)
            if values[0].shape == probe.shape and torch.allclose(*values, rtol=0, atol=1e-9):
                return name
    raise UsageError(
        f"from_torch does not know the activation {activation!r}. It takes: {', '.join(known)}."
    )
