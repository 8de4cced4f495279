"""Giving freed memory back to the system, which glibc would keep and not use again.

An evaluation frees its activations, but the small nodes of its graph stay between them. Each hole
is then a few bytes too short for another aligned tensor of its size, so the heap grows instead.
"""

import ctypes
import sys

from torch import Tensor

_MOST = 100_000_000  # bytes in holes; a trim also drops the pages that the next evaluation needs
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_HOLES = 5  # states' worth that an evaluation leaves, as measured on a transformer block


class HeapTrimmer:
    """Estimates the holes that one solve has left, and trims the heap when they are many."""

    def __init__(self) -> None:
        self.bytes = 0

    def note_evaluation(self, state: Tensor) -> None:
        self.bytes += _HOLES * state.nbytes if state.is_cpu else 0
        if _TRIM is not None and self.bytes >= _MOST:
            self.bytes = 0
            _TRIM(ctypes.c_size_t(0))
