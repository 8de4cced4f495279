"""`metrics.csv`, which outlives a resume as Lightning's own CSV logger does not, and its plot."""

import csv
import io
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from odeformer.diagnostics.curves import training_figure
from odeformer.diagnostics.plots import save_figure
from odeformer.files.safe import HeldError, write_text
from odeformer.runs.config import CLASSES, Config, class_of
from odeformer.runs.folder import LATER_METRICS, METRICS, PLOT, Folder
from odeformer.transformer import saving

_PLOT_SECONDS = 60  # and at the end


class Log(Logger):
    """Each row has the `step`, which counts the updates made, and the `seconds` so far."""

    name = version = ""

    def __init__(self, folder: Folder, rows: list[dict[str, Any]]) -> None:
        super().__init__()
        self.folder, self.rows = folder, rows
        self._start = time.time() - (float(rows[-1].get("seconds") or 0) if rows else 0)
        self._next_write, self._written = 0.0, len(rows)
        self._earlier = {_content(row) for row in rows}  # a killed run makes some updates again
        self.updates: Callable[[], int] | None = None  # Lightning's own step slips on a resume

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The run's config has them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = step if self.updates is None else self.updates()
        row: dict[str, Any] = {"step": step, "seconds": round(time.time() - self._start, 1)}
        row |= {name: f"{float(value):.7g}" for name, value in metrics.items()}
        if _content(row) not in self._earlier:
            self.rows.append(row)
        if time.time() >= self._next_write:
            self._write()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        try:
            self._write()
        except OSError:
            if status != "failed":  # or else it would hide the first error
                raise

    def flush(self) -> None:
        """Write now, and again with the next row, which may be that of a checkpoint's update."""
        self._write()
        self._next_write = 0.0

    def _write(self) -> None:
        if len(self.rows) == self._written:
            return
        start, table = time.time(), io.StringIO()
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        writer = csv.DictWriter(table, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        try:
            write_text(self.folder.path / METRICS, table.getvalue())
            (self.folder.path / LATER_METRICS).unlink(missing_ok=True)
        except HeldError:
            write_text(self.folder.path / LATER_METRICS, table.getvalue())
        self._written = len(self.rows)
        self._next_write = start + 100 * (time.time() - start)  # at most 1% of the time


def _content(row: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    return frozenset((k, str(v)) for k, v in row.items() if k != "seconds" and v != "")


class Plot(Checkpoint):
    """Draws the log. As a `Checkpoint` it comes after the best model has been stored."""

    def __init__(self, folder: Folder, log: Log, config: Config) -> None:
        self.folder, self._log, self._drawn = folder, log, time.monotonic()
        names = filter(None, (class_of(config, key) for key in CLASSES))
        self._title = " on ".join(name.rpartition(".")[2] for name in names)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and time.monotonic() > self._drawn + _PLOT_SECONDS:
            self.draw(pl_module.metric)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            self.draw(pl_module.metric)

    def draw(self, metric: str) -> None:
        title, step = self._title, saving.read_notes(self.folder.path).get("step")
        kept = None if step is None else int(step)
        if (score := self.folder.best().get(metric)) is not None:
            title += f"\nkept after update {kept:,}, with a validation {metric} of {score:.4g}"
        with suppress(HeldError):  # by a viewer, and the log has the numbers
            save_figure(training_figure(self._log.rows, title, kept), self.folder.path / PLOT)
        self._drawn = time.monotonic()
