"""`odeformer predict`, `embed` and `translate` for texts."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.files.columns import Table
from odeformer.files.output import report
from odeformer.tasks.common.embedding import write_vectors
from odeformer.tasks.common.inputs import read_like_fit, refuse_flags, texts_of
from odeformer.tasks.common.labelling import FOR_OTHERS, label_inputs, label_table
from odeformer.tasks.text.classification.table import read_texts
from odeformer.tasks.text.model import ids_and_mask, padded

_BATCH = 32


def predict(arguments: Namespace, model: Any) -> None:
    refuse_flags(arguments, model, *FOR_OTHERS)
    outputs_of = partial(_rows, model, model)
    if arguments.table is None:
        label_inputs(arguments, model, outputs_of, texts_of(arguments, blank=False))
    elif arguments.out is None:
        raise UsageError("--table needs --out, the .csv file to write its rows to.")
    else:
        label_table(model, outputs_of, *_table_of(arguments, model.spec.labels), arguments.out)


def embed(arguments: Namespace, model: Any) -> None:
    if arguments.table is not None:
        table, column = _table_of(arguments, model.spec.labels)
        texts = [text.strip() for text in table.column(column)]
    elif not (texts := texts_of(arguments)):
        raise UsageError(f"{arguments.file} is empty. It needs a text on each line.")
    write_vectors(arguments, _rows(model, model.pooled, texts))
    if arguments.json:
        report(arguments, [{"row": n, "input": text} for n, text in enumerate(texts)])


@torch.no_grad()
def _rows(model: Any, work: Callable[..., Tensor], texts: list[str]) -> Iterator[Tensor]:
    rows, device = model.text_ids(texts), next(model.parameters()).device
    for start in range(0, len(texts), _BATCH):
        yield from work(*ids_and_mask(padded(rows[start : start + _BATCH]).to(device))).cpu()


def translate(arguments: Namespace, model: Any) -> None:
    texts = texts_of(arguments)
    results = model.translate(texts, beam=arguments.beam)
    if arguments.json:
        pairs = zip(texts, results, strict=True)
        report(arguments, [{"input": text, "translation": result} for text, result in pairs])
    else:
        print(*results, sep="\n", file=arguments.stdout)


def _table_of(arguments: Namespace, kind: str) -> tuple[Table, int]:
    """The table and its column of texts. `kind` is that of the model's labels."""
    return read_like_fit(arguments, "text", partial(read_texts, kind=kind))
