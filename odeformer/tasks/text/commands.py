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
from odeformer.files.report import shortened
from odeformer.tasks.common.embedding import write_vectors
from odeformer.tasks.common.inputs import read_like_fit, refuse_flags, texts_of
from odeformer.tasks.common.labelling import CUT, FOR_OTHERS, label_inputs, label_table, with_cuts
from odeformer.tasks.text.classification.table import read_texts
from odeformer.tasks.text.model import ids_and_mask, padded

_BATCH, _SORTED_TOGETHER = 32, 2048


def predict(arguments: Namespace, model: Any) -> None:
    refuse_flags(arguments, model, *FOR_OTHERS)
    if arguments.table is None:
        reader = _Reader(model, model, texts := texts_of(arguments, blank=False))
        return label_inputs(arguments, model, reader.outputs, texts, reader.cut)
    if arguments.out is None:
        raise UsageError("--table needs --out, the .csv file to write its rows to.")
    table, column = _table_of(arguments, model.spec.labels)
    reader = _Reader(model, model, list(filter(None, map(str.strip, table.column(column)))))
    return label_table(model, reader.outputs, table, column, arguments.out, reader.cut)


def embed(arguments: Namespace, model: Any) -> None:
    if arguments.table is not None:
        table, column = _table_of(arguments, model.spec.labels)
        texts = [text.strip() for text in table.column(column)]
    elif not (texts := texts_of(arguments)):
        raise UsageError(f"{arguments.file} is empty. It needs a text on each line.")
    reader = _Reader(model, model.pooled, texts)
    write_vectors(arguments, reader.outputs(texts))
    rows: list[dict[str, Any]] = [{"row": n, "input": text} for n, text in enumerate(texts)]
    rows = with_cuts(rows, reader.cut)
    if arguments.json:
        report(arguments, rows)
    elif reader.cut:
        report(arguments, [row | {"input": shortened(row["input"])} for row in rows if row[CUT]])


class _Reader:
    """Gives some texts to `work`, which is the model or one of its methods.

    Attributes:
        cut: The texts of which it reads only a part.
    """

    def __init__(self, model: Any, work: Callable[..., Tensor], texts: list[str]) -> None:
        rows, cut = model.text_ids(texts)
        self.work, self.device = work, next(model.parameters()).device
        self.ids, self.cut = dict(zip(texts, rows, strict=True)), {texts[n] for n in cut}

    @torch.no_grad()
    def outputs(self, texts: list[str]) -> Iterator[Tensor]:
        """In their order. A batch holds texts of similar length, so that little is padding."""
        for start in range(0, len(texts), _SORTED_TOGETHER):
            some = texts[start : start + _SORTED_TOGETHER]
            found: dict[str, Tensor] = {}
            by_length = sorted(some, key=lambda text: len(self.ids[text]))
            for first in range(0, len(some), _BATCH):
                batch = by_length[first : first + _BATCH]
                ids = padded([self.ids[text] for text in batch]).to(self.device)
                found.update(zip(batch, self.work(*ids_and_mask(ids)).cpu(), strict=True))
            yield from map(found.__getitem__, some)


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
