"""Exporting so that a file appears only once it has given the model's logits."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.export import onnx_file
from odeformer.export.tracing import Inputs, sample, trace
from odeformer.files import require_writable
from odeformer.integrate.solver import resolution
from odeformer.models.base import Model

_TOLERANCE = 1e-4  # times the largest logit, where that is above 1
_SIZES = ((3, 7), (1, 1))  # batch and tokens, neither of which it is traced with


def export(model: Model, path: Path) -> dict[str, float]:
    """The file's size, and its largest difference from the model with what was allowed."""
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UsageError(f"--out must be a file that ends in {' or '.join(_WRITERS)}, not {path}.")
    if model.solver.adaptive:
        raise UsageError(
            f"{model.solver.method} chooses its steps as it goes, which an exported graph cannot. "
            "Pick a fixed method, as in: --solver.method rk4 --solver.steps 4"
        )
    require_writable(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        cases = [(inputs := sample(model, *size), model(**inputs)) for size in _SIZES]
    allowed = _precision(model) * max(1.0, *[float(wanted.abs().max()) for _, wanted in cases])
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        run = _WRITERS[path.suffix.lower()](model, Path(scratch, path.name))
        gaps = [(run(inputs) - wanted).abs().max() for inputs, wanted in cases]
        difference = float(torch.stack(gaps).max())
        if not difference <= allowed:
            raise UsageError(
                f"The exported graph's logits differ from the model's by {difference:.3g}, where "
                f"{allowed:.3g} is allowed, so nothing was written. If the solve magnifies "
                "rounding, try another --solver.method or --solver.steps."
            )
        files = [file.replace(path.with_name(file.name)) for file in Path(scratch).iterdir()]
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    return {"megabytes": megabytes, "difference": difference, "allowed": allowed}


def _precision(model: Model) -> float:
    """Under leapfrog, the last bit can round an increment to the next point of the grid."""
    if model.solver.method != "leapfrog":
        return _TOLERANCE
    return _TOLERANCE + 4 * resolution(model.solver)


def _write_program(model: Model, path: Path) -> Callable[[Inputs], Tensor]:
    torch.export.save(trace(model), path)
    module = torch.export.load(path).module().requires_grad_(False)
    return lambda inputs: module(*inputs.values())


_WRITERS = {".onnx": onnx_file.write, ".pt2": _write_program}
