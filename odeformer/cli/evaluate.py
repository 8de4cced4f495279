"""`odeformer validate` and `odeformer test`."""

from argparse import Namespace

from lightning.pytorch.utilities.model_helpers import is_overridden

from odeformer.cli.output import report
from odeformer.cli.runs import open_run


def run(arguments: Namespace) -> None:
    opened = open_run(arguments)
    part = "test" if arguments.command == "test" else "val"
    source = opened.task if opened.data is None else opened.data
    loader = is_overridden("test_dataloader", source)
    if part == "test" and not (loader and getattr(source, "has_test", True)):
        print(
            "The data has no test part, so this scores its validation part, which also chose "
            "the model."
        )
        part = "test" if loader else "val"
    report(arguments, opened.score(part))
