"""Exporting so that a file appears only once it has given the model's logits."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.export import onnx_file
from odeformer.export.signature import Inputs
from odeformer.export.tracing import trace
from odeformer.files.safe import require_writable, writing
from odeformer.integrate.solver import resolution
from odeformer.transformer.modes import without_dropout
from odeformer.transformer.solvers import solvers_of

_TOLERANCE = 1e-4  # times the largest logit, where that is above 1
_SIZES = ((3, 7), (1, 1))  # batch and tokens, neither of which it is traced with


def export(model: Any, path: Path) -> dict[str, float]:
    """The file's size, and its largest difference from the model with what was allowed."""
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UsageError(
            f"--out must be a file that ends in {' or '.join(_WRITERS)}, not {path}. For a folder "
            "that transformers reads, give --format transformers."
        )
    for solver in filter(lambda solver: solver.adaptive, solvers_of(model).values()):
        raise UsageError(
            f"{solver.method} chooses its steps as it goes, which an exported graph cannot. "
            "Pick a fixed method, as in: --solver.method rk4 --solver.steps 4"
        )
    with scratch_folder(path) as scratch, without_dropout(model.modules()):
        run = _WRITERS[path.suffix.lower()](model, scratch / path.name)
        metrics = compare(model, run, samples_for(model))
        files = [file.replace(path.with_name(file.name)) for file in scratch.iterdir()]
    return {"megabytes": sum(file.stat().st_size for file in files) / 1e6, **metrics}


def samples_for(model: Any) -> list[Inputs]:
    return [model.export_signature().sample(*size) for size in _SIZES]


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    require_writable(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        yield Path(scratch)


@torch.no_grad()
def compare(
    model: Any, run: Callable[[Inputs], Any], cases: list[Inputs], skip_padding: bool = False
) -> dict[str, float]:
    gaps, largest = [], 1.0
    for inputs in cases:
        by_place, by_name = model.export_signature().split(inputs)
        wanted, found = _as_one_tensor(model(*by_place, **by_name)), _as_one_tensor(run(inputs))
        if skip_padding and "ids" in inputs and wanted.ndim == 3:
            wanted, found = (each[inputs["attention_mask"].bool()] for each in (wanted, found))
        gaps.append((found - wanted).abs().max())
        largest = max(largest, float(wanted.abs().max()))
    # Under a method that rounds its states, a last bit can move one to the next point of the grid.
    rounding = max(map(resolution, solvers_of(model).values()), default=0)
    allowed = (_TOLERANCE + 4 * rounding) * largest
    difference = float(torch.stack(gaps).max())
    if not difference <= allowed:
        raise UsageError(
            f"The exported logits differ from the model's by {difference:.3g}, where "
            f"{allowed:.3g} is allowed, so nothing was written. If the solve magnifies "
            "rounding, try another --solver.method or --solver.steps."
        )
    return {"difference": difference, "allowed": allowed}


def _as_one_tensor(outputs: Any) -> Tensor:
    """A round has several outputs."""
    if isinstance(outputs, Tensor):
        return outputs
    return (
        outputs[0]
        if len(outputs) == 1
        else torch.cat([part.flatten().double() for part in outputs])
    )


def _write_program(model: Any, path: Path) -> Callable[[Inputs], Tensor]:
    content = io.BytesIO()  # torch hides the cause when its own write fails
    torch.export.save(trace(model), content)
    path.write_bytes(content.getbuffer())
    module = torch.export.load(path).module().requires_grad_(False)
    split = model.export_signature().split
    return lambda inputs: module(*split(inputs)[0], **split(inputs)[1])


_WRITERS = {".onnx": onnx_file.write, ".pt2": _write_program}
