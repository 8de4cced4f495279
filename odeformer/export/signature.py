"""What a module tells `export` about its call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from odeformer.errors import UsageError

Inputs = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Signature:
    """A module that can be exported gives one from `export_signature()`.

    Attributes:
        sample: From a batch size and a length, seeded inputs in the order of the call.
        free_axes: For each input, the names of the axes that may have any size.
        outputs: Their names.
        masks: Each mask that may be left out, with the input that it covers.
        by_name: The inputs that the call takes by name.
    """

    sample: Callable[[int, int], Inputs]
    free_axes: dict[str, dict[int, str]]
    outputs: tuple[str, ...] = ("logits",)
    masks: dict[str, str] = field(default_factory=dict)
    by_name: tuple[str, ...] = ()

    def split(self, inputs: Inputs) -> tuple[tuple[Tensor, ...], Inputs]:
        """Those that the call takes by place, and those that it takes by name."""
        named = {name: inputs[name] for name in self.by_name if name in inputs}
        return tuple(value for name, value in inputs.items() if name not in named), named


class OnExample(nn.Module):
    """Any module's call, to be traced on real inputs, with only the batch's size left free."""

    def __init__(self, module: nn.Module, example: Inputs, outputs: tuple[str, ...] = ()) -> None:
        super().__init__()
        with torch.no_grad():
            result = module(*example.values())
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not all(isinstance(part, Tensor) for part in (*example.values(), *results)):
            raise UsageError(
                f"To be exported, {type(module).__name__}.forward must take tensors, and return a "
                "tensor or a tuple of them."
            )
        numbered = tuple(f"outputs_{n}" for n in range(len(results)))
        self.module, self.example = module, example
        self.outputs = outputs or (numbered if len(results) > 1 else ("outputs",))

    def forward(self, *inputs: Tensor) -> Any:
        result = self.module(*inputs)
        return result if isinstance(result, Tensor) else tuple(result)

    def export_signature(self) -> Signature:
        def sample(batch: int, _length: int) -> Inputs:
            return {name: x[torch.arange(batch) % len(x)] for name, x in self.example.items()}

        free_axes = {name: {0: "batch"} for name in self.example}
        return Signature(sample=sample, free_axes=free_axes, outputs=self.outputs)
