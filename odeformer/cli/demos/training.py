"""Training a demo's model, as `odeformer fit` would."""

from argparse import Namespace
from pathlib import Path

from odeformer.cli.fit import fit_with_flags
from odeformer.runs.run import Run


def trained(arguments: Namespace, flags: str, out: Path, *more: str) -> Run:
    overwrite = ["--overwrite"] if arguments.overwrite else []
    fit_with_flags([*flags.split(), *more, f"--out={out}", *overwrite], arguments.stdout)
    return Run(out)
