"""A module's call as one graph, with the batch and the lengths left free."""

from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection


def trace(model: Any) -> ExportedProgram:
    signature = model.export_signature()
    inputs, shapes = signature.sample(2, 4), ShapesCollection()
    for name, axes in signature.free_axes.items():
        shapes[inputs[name]] = dict.fromkeys(axes, Dim.AUTO)
    return torch.export.export(model, *signature.split(inputs), dynamic_shapes=shapes)
