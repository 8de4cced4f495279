"""The new inputs of `predict` and `embed`: pictures, texts, or a column of a table."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from odeformer.cli.data_record import read_summary
from odeformer.errors import UsageError
from odeformer.inputs.columns import Table
from odeformer.inputs.images import find_images
from odeformer.inputs.labelled import read_texts
from odeformer.inputs.report import shortened
from odeformer.inputs.rows import Layout
from odeformer.inputs.text import read_lines
from odeformer.models.image import ImageClassifier
from odeformer.models.text import ids_and_mask, padded, sentence_ids

_BATCH = 32
_READING = ("encoding", "text_column", *[declared.name for declared in fields(Layout)])


def pictures_of(arguments: Namespace) -> list[str]:
    if arguments.table is not None:
        raise UsageError("--table is for texts. Give the image files or folders after the run.")
    names = list(arguments.inputs)
    if arguments.file is not None:
        names += filter(None, read_lines(arguments.file, arguments.encoding, "--encoding"))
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
    """The table and its column of texts."""

    def read(path: Path, encoding: str, column: Any, *how: Any) -> tuple[Table, int]:
        return read_texts(path, encoding, column, kind, *how)

    return read_like_fit(arguments, "text", read)


def read_like_fit(
    arguments: Namespace, role: str, reader: Callable[..., tuple[Table, int]]
) -> tuple[Table, int]:
    """--table and its column for `role`. Where it is in doubt, the run's own settings decide."""
    if arguments.inputs or arguments.file is not None:
        raise UsageError("Give either --table, or texts and --file.")
    if not arguments.table.is_file():
        raise FileNotFoundError(f"{arguments.table} is not a file. Check --table.")
    given = {name: _plain(getattr(arguments, f"data.{name}")) for name in _READING}
    picked = getattr(arguments, f"data.{role}_column")
    given[f"{role}_column"] = given["text_column"] if picked is None else _plain(picked)
    if arguments.encoding != "utf-8":
        given["encoding"] = given["encoding"] or arguments.encoding
    given = {name: value for name, value in given.items() if value is not None}
    stored = _stored_reading(arguments.run)
    names = {k.removesuffix("_column"): v for k, v in stored.items() if k.endswith("_column")}
    known = {role: name for role, name in names.items() if isinstance(name, str)}
    known |= read_summary(arguments.run).get("columns", {})

    def read(settings: dict[str, Any]) -> tuple[Table, int]:
        layout = Layout(*[settings.get(name) for name in _READING[2:]])
        how = settings.get("encoding", "utf-8"), settings.get(f"{role}_column"), layout
        return reader(arguments.table, *how, known)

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


def _plain(value: str | None) -> Any:
    known = value is not None and (value.isdecimal() or value.lower() in ("true", "false"))
    return json.loads(value.lower().lstrip("0") or "0") if value and known else value


def _stored_reading(run: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load((run / "config.yaml").read_bytes())["data"]["init_args"])
    except (FileNotFoundError, yaml.YAMLError, KeyError, TypeError):
        return {}


@torch.no_grad()
def in_batches(model: Any, work: Callable[..., Tensor], inputs: list[str]) -> Iterator[Tensor]:
    """`work` is the model or one of its methods."""
    starts = range(0, len(inputs), _BATCH)
    if isinstance(model, ImageClassifier):
        for start in starts:
            yield work(model.preprocess(inputs[start : start + _BATCH])).cpu()
        return
    if model.tokenizer is None:
        raise UsageError("The model was trained on ids and has no tokenizer to read text with.")
    rows = sentence_ids(model.tokenizer, inputs, model.longest, "the input")
    device = next(model.parameters()).device
    for start in starts:
        yield work(*ids_and_mask(padded(rows[start : start + _BATCH]).to(device))).cpu()
