"""When glibc gives freed memory back to the system: by itself it does so too soon, or too late.

Too soon: it returns the heap's free end as soon as that is twice the largest block freed so far.
Each evaluation would then fault its pages in again, which can take a quarter of a pass.

Too late: an evaluation frees its activations, but the small nodes of its graph stay between them.
Each hole is a few bytes too short for another aligned tensor of its size, so the heap grows.
"""

import ctypes
import sys

import torch
from torch import Tensor

_MOST = 100_000_000  # bytes in holes; a trim also drops the pages that the next evaluation needs
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_HOLES = 5  # states' worth that an evaluation leaves, as measured on a transformer block
_LARGEST_BLOCK = 2**25 - 2**16  # bytes; glibc learns nothing from a larger one

if _TRIM is not None:  # it is never touched, so it takes no memory
    torch.empty(_LARGEST_BLOCK, dtype=torch.uint8, device="cpu")


class HeapTrimmer:
    """Estimates the holes that one solve has left, and trims the heap when they are many."""

    def __init__(self) -> None:
        self.bytes = 0

    def note_evaluation(self, state: Tensor) -> None:
        self.bytes += _HOLES * state.nbytes if state.is_cpu else 0
        if _TRIM is not None and self.bytes >= _MOST:
            self.bytes = 0
            _TRIM(ctypes.c_size_t(0))
