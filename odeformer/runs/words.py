"""The short pass over a command line, before a parser sees it. It needs no Lightning."""

import re
from collections.abc import Sequence
from contextlib import suppress

from odeformer.errors import UsageError

# The flags of a run's config and of its solver. Each takes one value.
_OF_CONFIG = re.compile(
    r"-c|--(config|seed_everything|(model|data|trainer|solver|optimizer|lr_scheduler)(\.[^=]+)?)"
)


def config_flags(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those flags, each as one word `--name=value`, and the other words."""
    flags, others, words = [], [], iter(argv)
    for word in words:
        name, given, text = word.partition("=")
        if word == "--":
            others += [word, *words]
        elif not _OF_CONFIG.fullmatch(name):
            others.append(word)
        elif given or not (text := next(words, "--")).startswith("--"):
            flags.append(f"{'--config' if name == '-c' else name}={text}")
        else:
            raise UsageError(
                f"{name} needs a value. For one that starts with --, write {name}=VALUE"
            )
    return flags, others


def prepared(flags: Sequence[str]) -> list[str]:
    """For a parser that has been told the classes, and so takes their settings directly."""
    flags = [re.sub(r"^--(model|data)=", r"--\1_class=", flag) for flag in flags]
    return [re.sub(r"^--(model|data)\.init_args\.", r"--\1.", flag) for flag in flags]


def number_or_text(text: str) -> object:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"null": None, "none": None, "true": True, "false": False}.get(text.lower(), text)
