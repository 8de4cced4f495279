"""`odeformer predict`."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from odeformer.cli.output import report
from odeformer.cli.using import open_model, texts_of
from odeformer.errors import UsageError
from odeformer.inputs.images import find_images
from odeformer.inputs.text import read_lines
from odeformer.models.image import ImageClassifier
from odeformer.models.text import ids_and_mask, padded, sentence_ids

_BATCH = 32


@torch.no_grad()
def run(arguments: Namespace) -> None:
    model = open_model(arguments)
    logits: Iterator[Tensor]
    if isinstance(model, ImageClassifier):
        inputs = _pictures(arguments)
        logits = (model(model.preprocess(batch)) for batch in _batches(inputs))
    else:
        inputs = [text for text in texts_of(arguments) if text.strip() or text in arguments.inputs]
        logits = _on_texts(model, inputs)
    chances = [row for batch in logits for row in batch.softmax(1).cpu()]
    rows = []
    for given, row in zip(inputs, chances, strict=True):
        best = int(row.argmax())
        label = model.classes[best] if model.classes else str(best)
        rows.append({"input": given, "label": label, "probability": float(row[best])})
    report(arguments, rows)


def _pictures(arguments: Namespace) -> list[str]:
    names = list(arguments.inputs)
    if arguments.file is not None:
        names += filter(None, read_lines(arguments.file, arguments.encoding, "--encoding"))
    if not names:
        raise UsageError("Give the image files or folders to label, after the run folder.")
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


def _on_texts(model: Any, texts: list[str]) -> Iterator[Tensor]:
    for rows in _batches(sentence_ids(model.tokenizer, texts, model.context, "the input")):
        yield model(*ids_and_mask(padded(rows).to(model.head.weight.device)))


def _batches(items: list[Any]) -> Iterator[list[Any]]:
    return (items[first : first + _BATCH] for first in range(0, len(items), _BATCH))
