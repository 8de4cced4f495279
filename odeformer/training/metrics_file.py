"""`metrics.csv`, which outlives a resume as Lightning's own CSV logger does not."""

import csv
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from odeformer.files import replacing

METRICS = "metrics.csv"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    if not (folder / METRICS).exists():
        return []
    with (folder / METRICS).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, restval=""))


class MetricsFile(Logger):
    """Each row has the `step`, which counts the updates made, and the `seconds` so far."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.rows = read_metrics(folder)
        self._start = time.time() - float(self.rows[-1].get("seconds") or 0 if self.rows else 0)
        self._next_write, self._written = 0.0, len(self.rows)
        # A run that was killed makes its last updates again.
        self._earlier = {_content(row) for row in self.rows}
        self.updates: Callable[[], int] | None = None  # Lightning's own step slips on a resume

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder)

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
            self.write()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        try:
            self.write()
        except OSError:
            if status != "failed":  # or else it would hide the first error
                raise

    def flush(self) -> None:
        """Write now, and again with the next row, which may be that of a checkpoint's update."""
        self.write()
        self._next_write = 0.0

    def write(self) -> None:
        if len(self.rows) == self._written:
            return
        start = time.time()
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        with (
            replacing(self.folder / METRICS) as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(self.rows)
        self._written = len(self.rows)
        self._next_write = start + 100 * (time.time() - start)  # at most 1% of the time


def _content(row: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    return frozenset((k, str(v)) for k, v in row.items() if k != "seconds" and v != "")
