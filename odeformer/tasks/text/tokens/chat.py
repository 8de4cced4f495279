"""Laying a conversation out as a model's chat template says."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from odeformer.errors import UsageError
from odeformer.tasks.text.tokens.conventions import Conventions

# A block that only marks replies for training. It becomes `with`, which does nothing either.
_GENERATION_TAG = re.compile(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})")


def render(messages: Sequence[Mapping[str, Any]], conventions: Conventions | None) -> str:
    """The text up to the start of the model's turn. The template runs in Jinja's sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if conventions is None or not conventions.chat_template:
        raise UsageError(
            "This model has no chat template, so it can only continue a text. Leave chat out, or "
            "convert an instruction-tuned model."
        )
    if not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages):
        raise UsageError("Each message must be a dict with a role and a content.")
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    jinja.globals |= {**conventions.tokens, "tools": None, "documents": None}
    template = _GENERATION_TAG.sub(r"\1with\2", conventions.chat_template)
    try:
        return jinja.from_string(template).render(messages=messages, add_generation_prompt=True)
    except Exception as error:  # a template can raise anything
        raise UsageError(f"The model's chat template failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise UsageError(message)
