"""What a run keeps of its data: `data.json` for people, and marks to know each example again."""

import json
import zipfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from odeformer.errors import UsageError
from odeformer.files import replacing, write_text
from odeformer.models import saving

if TYPE_CHECKING:  # predict reads the record, and does without Lightning
    from odeformer.data.base import Data, Seen

SUMMARY, SEEN = "data.json", "seen.npz"


def summary_of(data: "Data") -> dict[str, Any]:
    parts = ("train", "val", "test")[: 2 + data.has_test]
    summary: dict[str, Any] = {"train": 0, "val": 0, "test": 0}
    summary |= {part: len(data.part(part)) for part in parts}
    summary |= {"left_out": data.report.left_out, "notes": data.report.reasons}
    if data.class_counts("train") is not None:
        classes: Counter[str] = Counter()
        for part in parts:
            classes.update(data.class_counts(part))
        summary["classes"] = dict(classes)
    if data.report.columns:
        summary["columns"] = data.report.columns
    return summary | {"split": data.split, "digests": {part: data.digest(part) for part in parts}}


def store(folder: Path, summary: dict[str, Any], seen: "Seen") -> None:
    if seen:
        with replacing(folder / SEEN) as scratch, scratch.open("wb") as file:
            np.savez(file, **seen)  # type: ignore[arg-type]
    write_text(folder / SUMMARY, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none of ours."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return summary if isinstance(summary, dict) and {"split", "digests"} <= set(summary) else {}


def read_seen(folder: Path) -> "Seen | None":
    try:
        with np.load(folder / SEEN, allow_pickle=False) as stored:
            return dict(stored)
    except FileNotFoundError:
        return None
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise UsageError(f"{folder / SEEN} is damaged ({error}). Copy it again.") from None


def split_of(folder: Path) -> str:
    """How the run in that folder held out its examples."""
    if summary := read_summary(folder):
        return summary["split"]
    stored = (folder / saving.CONFIG).exists()
    return saving.read_config(folder).get("split", "content") if stored else "position"
