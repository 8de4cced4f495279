"""`odeformer embed`."""

from argparse import Namespace

import numpy as np
import torch

from odeformer.cli.inputs import in_batches, pictures_of, table_of
from odeformer.cli.output import report
from odeformer.cli.using import open_model, texts_of
from odeformer.errors import UsageError
from odeformer.files.safe import replacing, require_writable
from odeformer.tasks.images.model import ImageClassifier


def run(arguments: Namespace) -> None:
    out = arguments.out
    if out.suffix.lower() != ".npy":
        raise UsageError(f"--out must end in .npy, not {out.name}.")
    require_writable(out.parent)
    model = open_model(arguments)
    if not hasattr(model, "pooled"):
        raise UsageError(f"embed needs a model of pictures or text, not one for {model.task}.")
    if isinstance(model, ImageClassifier):
        inputs = pictures_of(arguments)
    elif arguments.table is not None:
        table, column = table_of(arguments, model.spec.labels)
        inputs = [text.strip() for text in table.column(column)]
    else:
        inputs = texts_of(arguments)
    if not inputs:
        raise UsageError(f"{arguments.file} is empty. It needs a text on each line.")
    vectors = torch.cat(list(in_batches(model, model.pooled, inputs))).float().numpy()
    with replacing(out) as scratch, scratch.open("wb") as file:
        np.save(file, vectors)
    print(f"Wrote {len(vectors):,} vector(s) of {vectors.shape[1]} numbers to {out}.")
    if arguments.json or isinstance(model, ImageClassifier):  # a folder's order is not plain
        report(arguments, [{"row": n, "input": given} for n, given in enumerate(inputs)])
