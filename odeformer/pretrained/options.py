"""Reading a model's files, so that no option in them goes unnoticed."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError


@dataclass(frozen=True)
class Options:
    """What may stand in one of a model's files. Anything else is refused by name.

    Attributes:
        applied: The options that we read, between spaces. A * stands for any letters.
        harmless: Likewise, those that change no result in evaluation mode.
        only: Options with the values that we reproduce.
    """

    applied: str = ""
    harmless: str = ""
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)

    def __or__(self, more: "Options") -> "Options":
        applied, harmless = f"{self.applied} {more.applied}", f"{self.harmless} {more.harmless}"
        return Options(applied, harmless, {**self.only, **more.only})

    def knows(self, option: str) -> bool:
        patterns = [*self.applied.split(), *self.harmless.split(), *self.only]
        return any(fnmatchcase(option, pattern) for pattern in patterns)

    def check(self, found: Mapping[str, Any], file: str) -> None:
        for option, value in found.items():
            if option in self.only and value not in self.only[option]:
                valid = " or ".join(map(str, self.only[option]))
                raise unsupported(option, value, f"In {file}, it must be {valid}.")
            if value not in (None, {}, []) and not self.knows(option):
                raise unsupported(option, value, f"odeformer knows no such option of {file}.")


def unsupported(option: str, value: Any, reason: str) -> UsageError:
    return UsageError(f"The model has {option}={value}, which is not supported. {reason}")


@contextmanager
def blaming(fault: str) -> Iterator[None]:
    """transformers raises errors of many classes. One of the disk's is passed on as it is."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise UsageError(f"{fault} ({error}).") from error


def is_there(path: Path) -> bool:
    """A broken link, as in a copy of the Hub's cache, counts, so that reading it fails."""
    return path.exists() or path.is_symlink()


def read_json(path: Path, kind: type = dict) -> Any:
    """Empty, if there is no such file."""
    with blaming(f"{path} is damaged"):
        found = json.loads(path.read_bytes()) if is_there(path) else kind()
        if not isinstance(found, kind):
            raise ValueError(f"it holds no {kind.__name__}")
    return found
