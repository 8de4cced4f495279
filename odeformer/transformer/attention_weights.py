"""Reading the weights of self-attention off the states of a solve."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from odeformer.transformer.field import Piecewise


def attention_along(problem: Piecewise, times: np.ndarray, path: Tensor, heads: int) -> Tensor:
    """`times` are (n,) or (batch, n), and `path` has the states at them. It uses `problem` up."""
    count, batch, tokens, _ = path.shape
    result = path.new_zeros(count, batch, heads, tokens, tokens)
    share = problem.depth / len(problem.blocks)
    found: list[Tensor] = []
    problem.call, problem.compiler = replace(problem.call, attention_weights=found), None
    # The margin gives a boundary to the later set even after rounding to float32.
    sets = np.searchsorted(problem.breaks, times + 1e-6 * problem.depth)
    sets = np.broadcast_to(np.where(np.isnan(times), -1, sets), (batch, count))
    for n, x in enumerate(path):
        t = path.new_tensor(np.nan_to_num(times[..., n])).clamp(max=problem.depth)
        for index in set(sets[:, n].tolist()) - {-1}:
            problem.bind((index + 0.5) * share, x)(t, x)
            rows = torch.from_numpy(sets[:, n] == index).to(x.device)
            result[n, rows] = torch.cat(found)[-batch:][rows].to(result.dtype)
            found.clear()
    return result
