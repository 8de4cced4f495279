"""Showing a classifier's figures for each class, and its confusion matrix."""

import warnings
from argparse import Namespace
from typing import Any

from odeformer.cli.output import print_table
from odeformer.diagnostics.confusion import confusion_figure
from odeformer.diagnostics.plots import save_figure
from odeformer.inputs.report import shortened
from odeformer.training.targets import MAX_CONFUSION

_ROWS, _COLUMNS = 50, 12  # classes that are printed


def show_classes(arguments: Namespace, details: dict[str, Any]) -> None:
    classes, confusion = details.get("per_class", {}), details.get("confusion")
    names = [shortened(name, 20) for name in classes]
    if classes and not arguments.json:
        rows = [[name, *figures.values()] for name, figures in classes.items()]
        if len(rows) > _ROWS:
            print(f"These are the {_ROWS} classes with the lowest F1. --json gives them all.")
            rows = sorted(rows, key=lambda row: (not row[4], row[3]))[:_ROWS]
        print(file=arguments.stdout)
        print_table(["class", *next(iter(classes.values()))], rows, arguments.stdout)
        if confusion and len(names) <= _COLUMNS:
            print(file=arguments.stdout)
            rows = [[name, *row] for name, row in zip(names, confusion, strict=True)]
            print_table(["true \\ predicted", *names], rows, arguments.stdout)
    if confusion:
        _plot(arguments, confusion, list(classes))
    elif "confusion" in details or arguments.plot:
        print(f"A confusion matrix needs a classifier with at most {MAX_CONFUSION:,} classes.")


def _plot(arguments: Namespace, confusion: list[list[int]], names: list[str]) -> None:
    path = arguments.plot or arguments.run / "confusion.png"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each character
            save_figure(confusion_figure(confusion, names), path)
    except OSError as error:
        if arguments.plot:
            raise
        warnings.warn(f"Could not write {path} ({error}). Give another --plot.", stacklevel=2)
    else:
        print(f"The confusion matrix is drawn in {path}.")
