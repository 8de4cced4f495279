"""`odeformer predict` and `embed` for pictures."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.files.images import find_images
from odeformer.files.output import report
from odeformer.files.text import read_lines
from odeformer.tasks.common.embedding import write_vectors
from odeformer.tasks.common.inputs import refuse_flags
from odeformer.tasks.common.labelling import FOR_OTHERS, label_inputs

_BATCH = 32


def predict(arguments: Namespace, model: Any) -> None:
    refuse_flags(arguments, model, *FOR_OTHERS)
    label_inputs(arguments, model, partial(_rows, model, model), _pictures_of(arguments))


def embed(arguments: Namespace, model: Any) -> None:
    files = _pictures_of(arguments)
    write_vectors(arguments, _rows(model, model.pooled, files))
    report(arguments, [{"row": n, "input": file} for n, file in enumerate(files)])


@torch.no_grad()
def _rows(model: Any, work: Callable[..., Tensor], files: list[str]) -> Iterator[Tensor]:
    for start in range(0, len(files), _BATCH):
        yield from work(model.preprocess(files[start : start + _BATCH])).cpu()


def _pictures_of(arguments: Namespace) -> list[str]:
    if arguments.table is not None:
        raise UsageError("--table is for texts. Give the image files or folders after the run.")
    names = list(arguments.inputs)
    if arguments.file is not None:
        lines = read_lines(arguments.file, arguments.encoding, "--encoding")
        names += filter(None, map(str.strip, lines))
    if not names:
        raise UsageError("Give the image files or folders, after the run folder.")
    files = []
    for name in names:
        path = Path(name).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"{name} does not exist. Give image files or folders.")
        found = [str(file) for file in find_images(path)] if path.is_dir() else [str(path)]
        if not found:
            raise UsageError(f"{name} holds no images. Give image files, or folders of them.")
        files += found
    return files
