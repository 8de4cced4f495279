"""Reading a study's folder.

`study.yaml` has an entry for each part, that is, each data set and task. Its `small` and `paper`
give the data, the learning rates to try, and the values in the contenders' braces. The part's
config is `<part>.yaml`, or `<part>-paper.yaml`.
"""

from pathlib import Path
from typing import Any

import yaml

from experiments.claims.training import Contender
from experiments.run import expanded


def parts_of(study: Path) -> dict[str, dict[str, Any]]:
    return yaml.safe_load((study / "study.yaml").read_bytes())


def contenders_of(study: Path, size: str, data: Path, runs: Path) -> list[Contender]:
    return [
        Contender(
            part=part,
            name=name,
            config=study / f"{part}{suffix(size)}.yaml",
            flags=expanded(flags.format(**entry[size])),
            rates=entry[size]["rates"],
            data=data / entry[size]["data"],
            runs=runs / "claims",
        )
        for part, entry in parts_of(study).items()
        for name, flags in entry["contenders"].items()
    ]


def suffix(size: str) -> str:
    return "" if size == "small" else f"-{size}"
