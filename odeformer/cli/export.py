"""`odeformer export`."""

from argparse import Namespace
from typing import Any

from odeformer.cli.output import report
from odeformer.cli.using import open_model
from odeformer.errors import UsageError
from odeformer.export.checked import export, give_back
from odeformer.export.tracing import OwnRound


def run(arguments: Namespace) -> None:
    out = arguments.out
    model = _own_round(arguments) if arguments.rest else open_model(arguments)
    if arguments.format == "transformers":
        report(arguments, {"file": str(out), **give_back(model, out)})
        print(f"In transformers, {out} gives the model's results.")
        return
    if arguments.format and out.suffix.lower() != f".{arguments.format}":
        raise UsageError(
            f"With --format {arguments.format}, --out must end in .{arguments.format}."
        )
    report(arguments, {"file": str(out), **export(model, out)})
    print(f"{out} gives the model's logits at other sizes than it was traced with.")


def _own_round(arguments: Namespace) -> Any:
    """The model of a task that --model names."""
    from odeformer.cli.opening import open_run  # only this needs Lightning
    from odeformer.runs.best_model import stored_model
    from odeformer.training.round_task import RoundTask

    opened = open_run(arguments)
    if (model := stored_model(opened.task)) is not None:
        return model
    if not isinstance(opened.task, RoundTask) or arguments.format == "transformers":
        raise UsageError(
            "Of your own tasks, export takes a RoundTask, to a .onnx or .pt2 file. For any other, "
            "give its module to torch.export.export."
        )
    batch = opened.batch("val")
    parts = list(batch.values()) if isinstance(batch, dict) else batch
    return OwnRound(opened.task, parts[0] if isinstance(parts, list | tuple) else batch)
