"""`odeformer validate` and `odeformer test`."""

from argparse import Namespace
from typing import Any

import lightning
from lightning.pytorch.utilities.model_helpers import is_overridden

from odeformer.cli.announce import announce_baseline, details_of
from odeformer.cli.output import report
from odeformer.cli.runs import open_run
from odeformer.cli.scores import show_classes
from odeformer.data.base import Data
from odeformer.diagnostics.memory import tensors_in
from odeformer.errors import UsageError


class _Count(lightning.Callback):
    """Counts the examples of the first loader, whose figures have the plain names."""

    count = 0

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not dataloader_idx:
            self.count += next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)

    on_validation_batch_start = on_test_batch_start


def run(arguments: Namespace) -> None:
    if arguments.plot is not None and arguments.plot.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"--plot must end in .png or .svg, not {arguments.plot.name}.")
    opened = open_run(arguments)
    part = "test" if arguments.command == "test" else "val"
    source = opened.task if opened.data is None else opened.data
    loader = is_overridden("test_dataloader", source)
    if part == "test" and not (loader and getattr(source, "has_test", True)):
        share = source.validated_share("val") if isinstance(source, Data) else 1
        if share == 1:
            print(
                "The data has no test part, so this scores its validation part, which also chose "
                "the model."
            )
        elif share:
            print(f"{share:.1%} of what is scored is validation data, which also chose the model.")
        part = "test" if loader else "val"
    counter = _Count()
    figures = opened.score(part, counter) | {"count": counter.count}
    details = details_of(opened.task)
    report(arguments, figures | details if arguments.json else figures)
    show_classes(arguments, details)
    announce_baseline(opened.task, figures)
