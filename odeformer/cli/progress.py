"""The progress bar of `fit`."""

import multiprocessing
import sys
from typing import Any

from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm


class Progress(TQDMProgressBar):
    """Into a file it writes seldom, and no second bar, which would have to move the cursor."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=2 if sys.stderr.isatty() else 100)

    def on_fit_start(self, *_: Any) -> None:
        if multiprocessing.parent_process():  # which ddp_spawn starts without `main`
            sys.stdout = sys.stderr

    def init_validation_tqdm(self) -> Tqdm:
        return super().init_validation_tqdm() if sys.stderr.isatty() else Tqdm(disable=True)

    def on_exception(self, *_: Any) -> None:
        if self._train_progress_bar is not None:  # so that the message has a line of its own
            self.train_progress_bar.close()
