"""Laying a conversation out as a model's chat template says."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from odeformer.errors import UsageError

_TRAINING_MARK = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")  # which prints nothing


def render(template: str, messages: Sequence[Mapping[str, Any]], tokens: Mapping[str, str]) -> str:
    """The text up to the start of the model's turn. The template runs in Jinja's sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages):
        raise UsageError("Each message must be a dict with a role and a content.")
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    template = _TRAINING_MARK.sub(lambda m: m[1] + ("endif" if m[2] else "if 1") + m[3], template)
    try:
        return jinja.from_string(template).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **tokens
        )
    except Exception as error:  # a template can raise anything
        raise UsageError(f"The model's chat template failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise UsageError(message)
