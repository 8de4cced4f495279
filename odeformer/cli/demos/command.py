"""`odeformer demo`: train a small model, then run its weights in many ways."""

from argparse import Namespace
from contextlib import nullcontext
from importlib import import_module

from odeformer.errors import UsageError
from odeformer.files.safe import outputs
from odeformer.runs.folder import CONFIG, new_folder


def run(arguments: Namespace) -> None:
    demo = import_module(f"odeformer.cli.demos.{arguments.which}")
    with nullcontext(arguments.out) if arguments.out else new_folder("demo") as out:
        if (out / CONFIG).exists() and not arguments.overwrite:
            raise UsageError(
                f"{out} already holds a run. Choose another --out, or add --overwrite."
            )
        with outputs([out / demo.PICTURE], "demo", arguments.overwrite):
            demo.show(arguments, out)
