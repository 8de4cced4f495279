"""Answering in evaluation mode, whatever mode the model is in."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def without_dropout(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Nothing changes on a model that is in evaluation mode, so threads may share that."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
