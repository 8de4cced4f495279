"""`odeformer export`."""

from argparse import Namespace
from typing import Any

from odeformer.cli.using import open_model
from odeformer.errors import UsageError
from odeformer.export.checked import export
from odeformer.files.output import report
from odeformer.pretrained.transformers_folder import give_back


def run(arguments: Namespace) -> None:
    out = arguments.out
    model = _of_named_task(arguments) if arguments.rest else open_model(arguments)
    if arguments.format == "transformers":
        report(arguments, {"file": str(out), **give_back(model, out)})
        print(f"In transformers, {out} gives the model's results.")
        return
    if arguments.format and out.suffix.lower() != f".{arguments.format}":
        raise UsageError(
            f"With --format {arguments.format}, --out must end in .{arguments.format}."
        )
    report(arguments, {"file": str(out), **export(model, out)})
    print(f"{out} gives the model's outputs on other batches than it was traced with.")


def _of_named_task(arguments: Namespace) -> Any:
    """What the task that --model names exports."""
    from odeformer.cli.opening import open_run  # only this needs Lightning

    opened = open_run(arguments)
    return opened.task.exportable(opened.batch("val"))
