"""`odeformer export`."""

from argparse import Namespace

from odeformer.cli.output import report
from odeformer.cli.using import open_model
from odeformer.errors import UsageError
from odeformer.export.checked import export, give_back


def run(arguments: Namespace) -> None:
    model, out = open_model(arguments), arguments.out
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
