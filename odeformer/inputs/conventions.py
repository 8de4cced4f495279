"""How a pretrained model expects its tokenizer to be used."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What transformers keeps beside `tokenizer.json`.

    Attributes:
        before: The ids that open each text, such as that of `[CLS]`.
        after: The ids that close it.
        start_id: What the model generates from when the prompt has no tokens.
        tokens: The special tokens by their roles, such as `eos_token`.
        sampling: The model's own `temperature`, `top_k`, `top_p` and `repetition_penalty`.
    """

    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    start_id: int | None = None
    tokens: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
