"""How `fit` shows its progress: one bar on a terminal, and plain lines in a file."""

import math
import multiprocessing
import sys
import time
from typing import Any

import lightning
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

_BAR_SECONDS, _LINE_SECONDS = 0.25, 30


class Progress(ProgressBar):
    """Counts the updates of the whole run. It reads the loss only to show it: that takes a wait."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled, self._loss, self._validated = True, "", ""
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        with tqdm.external_write_mode(sys.stderr):
            print(*args, **kwargs)

    def on_fit_start(self, *_: Any) -> None:
        if multiprocessing.parent_process():  # which ddp_spawn starts without `main`
            sys.stdout = sys.stderr

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        total = trainer.estimated_stepping_batches
        self._total = int(total) if 0 <= total < math.inf else None
        self._first, self._loss, self._validated = trainer.global_step, "", ""
        self._start = self._shown = time.monotonic()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if self._is_due():
            self._show(trainer, self._metrics(trainer))

    def on_validation_batch_end(
        self,
        trainer: lightning.Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._bar is not None and self._is_due():
            total = trainer.num_val_batches[dataloader_idx]
            self._show(trainer, f"validating {batch_idx + 1}/{total}")

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        name = pl_module.metric
        if not trainer.sanity_checking and f"val/{name}" in (logged := trainer.callback_metrics):
            self._validated = f"val {name} {float(logged[f'val/{name}']):.4g}"

    def on_train_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        metrics = self._metrics(trainer)  # on every device, in case that gathers a logged value
        if self._enabled and trainer.global_step > self._first:
            self._show(trainer, metrics)
        self.on_exception()

    def on_exception(self, *_: Any) -> None:
        if self._bar is not None:  # so that what follows has a line of its own
            self._bar.close()
            self._bar = None

    def _is_due(self) -> bool:
        pause = _BAR_SECONDS if sys.stderr.isatty() else _LINE_SECONDS
        return self._enabled and time.monotonic() - self._shown >= pause

    def _metrics(self, trainer: lightning.Trainer) -> str:
        """What a subclass logs with `prog_bar=True` comes last, where a narrow terminal cuts."""
        if (loss := trainer.callback_metrics.get("train/loss")) is not None:
            self._loss = f"loss {float(loss):#.4g}"
        asked = trainer.progress_bar_metrics.items()
        own = [f"{k} {v:.4g}" for k, v in asked if not k.startswith(("train/", "val/"))]
        return ", ".join(filter(None, [self._loss, self._validated, *own]))

    def _show(self, trainer: lightning.Trainer, metrics: str) -> None:
        self._shown, step, terminal = time.monotonic(), trainer.global_step, sys.stderr.isatty()
        spent = self._shown - self._start
        count, clock = f"Update {step}", tqdm.format_interval(spent)
        if self._total:
            count += f"/{self._total}"
            left = spent * max(0, self._total - step) / max(1, step - self._first)
            clock += f"<{tqdm.format_interval(left)}"
        text = ", ".join(filter(None, [clock, metrics]))
        if not terminal:
            print(f"{count}, {text}", file=sys.stderr, flush=True)
            return
        if self._bar is None:
            self._bar = tqdm(
                total=self._total, file=sys.stderr, dynamic_ncols=True, bar_format="{desc}"
            )
        # The text goes into fields, since a metric's name may hold the braces of a format.
        self._bar.bar_format = "{desc} |{bar}| {unit}" if self._total else "{desc}, {unit}"
        self._bar.n, self._bar.desc, self._bar.unit = min(step, self._total or step), count, text
        self._bar.refresh()
