"""Writing a traced model as ONNX, and running the file."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeformer.export.signature import Inputs
from odeformer.export.tracing import trace

_FOLDED = 1024  # entries; a larger constant that is computed from a weight would be a copy of it


def write(model: Any, path: Path) -> Callable[[Inputs], tuple[Tensor, ...]]:
    """Returns a function that runs the file in onnxruntime."""
    try:
        import onnxruntime
        import onnxscript.optimizer
    except ImportError:
        raise ImportError(
            "Exporting to ONNX needs the onnx extra. In a checkout of odeformer-torch, run: "
            "pip install '.[onnx]'"
        ) from None
    signature = model.export_signature()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*The axis name")  # that ids and mask share theirs
        program: Any = torch.onnx.export(
            trace(model),
            input_names=list(signature.free_axes),
            output_names=signature.outputs,
            dynamic_shapes=signature.free_axes,
            optimize=False,
            verbose=False,
        )
    graph = program.model.graph
    onnxscript.optimizer.optimize(program.model, input_size_limit=64, output_size_limit=_FOLDED)
    for mask, ids in signature.masks.items():
        _make_optional(graph, mask, ids)
    for part in (graph, *graph.all_nodes()):  # stack traces, with this machine's paths
        part.metadata_props.clear()
    program.save(path)  # weights of over 2 GB go into a second file

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: tuple(
        map(torch.from_numpy, session.run(None, {k: v.numpy() for k, v in inputs.items()}))
    )


def _make_optional(graph: Any, mask: str, ids: str) -> None:
    """An ONNX input with a stored value may be left out. Here it is a 1, spread over the ids."""
    from onnxscript import ir

    given, tokens = (next(v for v in graph.inputs if v.name == name) for name in (mask, ids))
    shape = ir.node("Shape", [tokens], name=f"{mask}_shape")
    spread = ir.node("Expand", [None, shape.outputs[0]], name=f"{mask}_spread")
    for node in (shape, spread):
        node.outputs[0].name = node.name
    given.replace_all_uses_with(spread.outputs[0])
    spread.replace_input_with(0, given)
    graph.insert_before(graph[0], [shape, spread])
    given.shape = ir.Shape([f"{mask}_rows", f"{mask}_columns"])
    given.const_value = ir.tensor(np.ones((1, 1), np.int64), name=mask)
    graph.register_initializer(given)
