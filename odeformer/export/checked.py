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
from odeformer.export.tracing import Inputs, OwnRound, sample, split, trace
from odeformer.files.safe import require_writable, writing
from odeformer.integrate.solver import resolution
from odeformer.pretrained import transformers_folder
from odeformer.pretrained.way_back import original_of
from odeformer.tasks.common.model import Model
from odeformer.transformer.modes import without_dropout

_TOLERANCE = 1e-4  # times the largest logit, where that is above 1
_SIZES = ((3, 7), (1, 1))  # batch and tokens, neither of which it is traced with


def export(model: Model | OwnRound, path: Path) -> dict[str, float]:
    """The file's size, and its largest difference from the model with what was allowed."""
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UsageError(
            f"--out must be a file that ends in {' or '.join(_WRITERS)}, not {path}. For a folder "
            "that transformers reads, give --format transformers."
        )
    if model.solver.adaptive:
        raise UsageError(
            f"{model.solver.method} chooses its steps as it goes, which an exported graph cannot. "
            "Pick a fixed method, as in: --solver.method rk4 --solver.steps 4"
        )
    with _scratch(path) as scratch, without_dropout(model.modules()):
        run = _WRITERS[path.suffix.lower()](model, scratch / path.name)
        metrics = _checked(model, run, [sample(model, *size) for size in _SIZES])
        files = [file.replace(path.with_name(file.name)) for file in scratch.iterdir()]
    return {"megabytes": sum(file.stat().st_size for file in files) / 1e6, **metrics}


def give_back(model: Model, folder: Path) -> dict[str, float]:
    """As `export`, into a folder that transformers reads."""
    target = original_of(model)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--out must be a new or empty folder, which {folder} is not.")
    with _scratch(folder.resolve()) as scratch, without_dropout(model.modules()):
        run = transformers_folder.write(model, target, scratch)
        cases = [_for_transformers(sample(model, *size), target.config) for size in _SIZES]
        metrics = _checked(model, run, cases, skip_padding=True)
        folder.mkdir(exist_ok=True)
        for part in list(scratch.iterdir()):
            part.replace(folder / part.name)
    return {"megabytes": sum(file.stat().st_size for file in folder.rglob("*")) / 1e6, **metrics}


def _for_transformers(inputs: Inputs, config: Any) -> Inputs:
    """There, some models know padding by its id and not by the mask."""
    if "ids" not in inputs:
        return inputs
    if (padding := config.pad_token_id) is None or padding < 0:
        return {name: value[:1] for name, value in inputs.items()}
    ids = torch.where(inputs["ids"] == padding, (padding + 1) % config.vocab_size, inputs["ids"])
    return inputs | {"ids": torch.where(inputs["attention_mask"].bool(), ids, padding)}


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    require_writable(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        yield Path(scratch)


@torch.no_grad()
def _checked(
    model: Any, run: Callable[[Inputs], Any], cases: list[Inputs], skip_padding: bool = False
) -> dict[str, float]:
    gaps, largest = [], 1.0
    for inputs in cases:
        wanted, found = _as_one_tensor(model(**inputs)), _as_one_tensor(run(inputs))
        if skip_padding and "ids" in inputs and wanted.ndim == 3:
            wanted, found = (each[inputs["attention_mask"].bool()] for each in (wanted, found))
        gaps.append((found - wanted).abs().max())
        largest = max(largest, float(wanted.abs().max()))
    # Under a method that rounds its states, a last bit can move one to the next point of the grid.
    allowed = (_TOLERANCE + 4 * resolution(model.solver)) * largest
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
    return lambda inputs: module(*split(inputs)[0], **split(inputs)[1])


_WRITERS = {".onnx": onnx_file.write, ".pt2": _write_program}
