"""How a pretrained model expects its tokenizer to be used."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What transformers and sentence-transformers keep beside `tokenizer.json`.

    Attributes:
        before: The ids that open each text, such as that of `[CLS]`.
        after: The ids that close it.
        prompt: What a sentence model writes before each text.
        longest: The most tokens that are read of a text.
        truncation_side: Where a longer text is cut: left or right.
        start_id: What the model generates from when the prompt has no tokens.
        stop_ids: The tokens with which it ends what it generates.
        tokens: The special tokens by their roles, such as `eos_token`.
        sampling: The model's own `temperature`, `top_k`, `top_p` and `repetition_penalty`.
    """

    before: list[int] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    prompt: str = ""
    longest: int | None = None
    truncation_side: str = "right"
    start_id: int | None = None
    stop_ids: list[int] = field(default_factory=list)
    tokens: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
