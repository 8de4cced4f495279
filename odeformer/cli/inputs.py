"""The new inputs of `predict` and `embed`: pictures, texts, or a column of a table."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.files.columns import Table
from odeformer.files.images import find_images
from odeformer.files.report import shortened
from odeformer.files.rows import TableOptions
from odeformer.files.text import read_lines
from odeformer.runs.config import settings_of
from odeformer.runs.folder import Folder
from odeformer.tasks.images.model import ImageClassifier
from odeformer.tasks.text.classification.table import read_texts
from odeformer.tasks.text.model import ids_and_mask, padded

_BATCH = 32
_OPTIONS = [option.name for option in fields(TableOptions)]


def pictures_of(arguments: Namespace) -> list[str]:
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


def table_of(arguments: Namespace, kind: str) -> tuple[Table, int]:
    """The table and its column of texts. `kind` is that of the model's labels."""
    return read_like_fit(arguments, "text", partial(read_texts, kind=kind))


def read_like_fit(
    arguments: Namespace, role: str, reader: Callable[..., tuple[Table, int]]
) -> tuple[Table, int]:
    """--table and its column for `role`. Where it is in doubt, the run's own settings decide."""
    if arguments.inputs or arguments.file is not None:
        raise UsageError("Give either --table, or texts and --file.")
    if not arguments.table.is_file():
        raise FileNotFoundError(f"{arguments.table} is not a file. Check --table.")
    flags = {name: getattr(arguments, f"data.{name}", None) for name in _OPTIONS}
    given = {name: _typed(name, text) for name, text in flags.items() if text is not None}
    if arguments.encoding != "utf-8":
        given.setdefault("encoding", arguments.encoding)
    column_flags = [getattr(arguments, f"data.{name}_column") for name in (role, "text")]
    if picked := next(filter(None, column_flags), None):
        given[f"{role}_column"] = picked
    folder = Folder(arguments.run)
    stored, known = settings_of(folder.config(), "data"), folder.columns()

    def read(settings: dict[str, Any]) -> tuple[Table, int]:
        options = TableOptions(**{name: settings[name] for name in _OPTIONS if name in settings})
        return reader(arguments.table, options, settings.get(f"{role}_column"), known)

    given.setdefault("formats", stored.get("formats", True))
    try:
        table, column = read(given)
    except UsageError as error:
        try:
            table, column = read(stored | given)
        except UsageError:
            raise error from None
    name = repr(shortened(table.header[column])) if table.header else column + 1
    print(f"Read {len(table.rows):,} rows of {arguments.table}, with {role}s in the column {name}.")
    return table, column


def _typed(name: str, text: str) -> Any:
    if name not in ("header", "quotes", "formats"):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if name == "header" and text.isdecimal():
        return int(text)
    raise UsageError(f"--data.{name} must be true or false, not {text!r}.")


@torch.no_grad()
def in_batches(model: Any, work: Callable[..., Tensor], inputs: list[str]) -> Iterator[Tensor]:
    """`work` is the model or one of its methods."""
    starts = range(0, len(inputs), _BATCH)
    if isinstance(model, ImageClassifier):
        for start in starts:
            yield work(model.preprocess(inputs[start : start + _BATCH])).cpu()
        return
    rows = model.text_ids(inputs)
    device = next(model.parameters()).device
    for start in starts:
        yield work(*ids_and_mask(padded(rows[start : start + _BATCH]).to(device))).cpu()
