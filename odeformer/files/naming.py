"""Telling from the names in a folder which part each file or folder is."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.files.images import entries
from odeformer.files.report import Report, listed

PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_HELD_OUT = ("eval", "evaluation", "holdout", "heldout")  # the first held-out part that is free
_FILLERS = "set|data|dataset|split|images|imgs"
_PART = re.compile(rf"({'|'.join([*PARTS, *_HELD_OUT])})(?:{_FILLERS})?\d*")
_NOT_DATA = ("readme", "license", "licence", "copying", "citation")


def name_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def part_word(name: str) -> str | None:
    """Such as `valid` for `ptb.valid.txt` or `ValidSet2.txt`."""
    words = name_words(name)[::-1]
    loose = [found[1] for word in words if (found := _PART.fullmatch(word))]
    certain = [word for word in (*words, *loose) if word in PARTS]
    return next(iter(certain + loose), None)


def only_a_part(name: str) -> bool:
    """Whether the name says nothing else, as `training_set` does and `train_station` does not."""
    words = [word for word in name_words(name) if not re.fullmatch(rf"{_FILLERS}|\d+|of", word)]
    return len(words) == 1 and part_word(words[0]) is not None


def by_part(paths: Iterable[Path]) -> dict[str, list[Path]]:
    words = {path: part_word(path.name) for path in paths}
    found: dict[str, list[Path]] = {}
    for path, word in words.items():
        if word in PARTS:
            found.setdefault(PARTS[word], []).append(path)
    free = next((part for part in ("val", "test") if part not in found), None)
    if free and (held_out := [path for path, word in words.items() if word in _HELD_OUT]):
        found[free] = held_out
    return found


def data_files(folder: Path) -> list[Path]:
    files = [path for path in entries(folder) if path.is_file()]
    return [path for path in files if "".join(name_words(path.name)[:1]) not in _NOT_DATA]


def report_unused(folder: Path, used: Sequence[Path], report: Report, advice: str) -> None:
    present = [*data_files(folder), *[path for path in entries(folder) if path.is_dir()]]
    kept = set(used)
    if unused := [path.name for path in present if path not in kept]:
        report.leave_out(len(unused), f"file(s) of {folder}: {listed(unused)}. {advice}")


def part_files(
    folder: Path, report: Report, *, shards: bool, candidate: Callable[[Path], bool] = bool
) -> dict[str, list[Path]]:
    """Each part's files. With `shards`, those whose names differ only in a number go together.

    Only a `candidate` is taken for a part by its name.
    """
    every = data_files(folder)
    found = by_part(filter(candidate, every)) or ({"train": every} if len(every) == 1 else {})
    for part, paths in found.items():
        stems = {re.sub(r"[\W\d_]", "", path.name.lower()) for path in paths}
        if len(paths) > 1 and (len(stems) > 1 or not shards):
            raise UsageError(
                f"{folder} has two files for the {part} part, {paths[0].name} and "
                f"{paths[1].name}. Join them, or move one away."
            )
    used = [path for paths in found.values() for path in paths]
    if len(used) == 1 and not only_a_part(used[0].stem):
        alike = [path.name for path in filter(candidate, every) if path.suffix == used[0].suffix]
        if len(alike) > 1:  # such as books, of which one is "The Night Train"
            raise UsageError(
                f"It is not plain which of {listed(alike)} in {folder} to use. Join them into one "
                "file and give that as --data.path, or name them train, valid and test."
            )
    if found:
        report_unused(folder, used, report, "Only those named train, valid or test are read.")
    return found
