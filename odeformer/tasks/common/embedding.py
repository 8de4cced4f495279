"""What `odeformer embed` writes."""

from argparse import Namespace
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from odeformer.files.safe import replacing


def write_vectors(arguments: Namespace, rows: Iterable[Tensor]) -> None:
    vectors = torch.stack(list(rows)).float().numpy()
    with replacing(arguments.out) as scratch, scratch.open("wb") as file:
        np.save(file, vectors)
    print(f"Wrote {len(vectors):,} vector(s) of {vectors.shape[1]} numbers to {arguments.out}.")
