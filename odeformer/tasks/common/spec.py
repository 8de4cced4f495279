"""The one value in which data and model meet."""

from dataclasses import dataclass, replace
from typing import Any, Self

from odeformer.errors import UsageError
from odeformer.files.preprocessing import Preprocessing
from odeformer.tasks.problems.notation.symbols import Notation
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

LABELS = ("labels", "label_mean", "label_scale")
_SHAPES = (
    "num_classes",
    "image_size",
    "channels",
    "vocab_size",
    "context",
    "mask_id",
    "end_id",
    "schema",
)
SIZES = (*_SHAPES, *LABELS, "length_ratio")
STORED = ("classes", "preprocessing", "tokenizer", "white", "notation")  # sizes are settings


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """How inputs are read. Data makes one or follows one, and a model stores one.

    Attributes:
        vocab_size: The model's vectors, which may be more than the tokenizer has tokens.
        keeps_context: Whether the model keeps all its positions when it trains on shorter texts.
        window: How far a token sees, if that slides along a longer text.
        white: The value that is white, in float and in integer pictures of more than 8 bits.
        schema: What else a task keeps of its data, as plain values that are one of its settings.
        labels: What `classes` name: classes, tags, or one output for numbers.
    """

    classes: list[str] | None = None
    image_size: list[int] | None = None
    channels: int | None = None
    preprocessing: Preprocessing | None = None
    tokenizer: Tokenizer | None = None
    vocab_size: int | None = None
    context: int | None = None
    keeps_context: bool = False
    window: int | None = None
    white: dict[str, float] | None = None
    notation: Notation | None = None
    schema: dict[str, Any] | None = None
    labels: str = "classes"
    label_mean: float = 0.0
    label_scale: float = 1.0

    def sizes(self) -> dict[str, Any]:
        """The arguments that a task takes from its data."""
        known = vars(self) | {"num_classes": self.classes and len(self.classes)}
        if self.tokenizer is not None:
            known |= {"mask_id": self.tokenizer.mask_id, "end_id": self.tokenizer.end_id}
        names = _SHAPES if self.labels == "classes" else SIZES
        return {name: known[name] for name in names if known.get(name) is not None}

    def completed(self, data: "InputSpec") -> Self:
        """A model's, with what it lacks taken from its data's."""
        ours, theirs = self.tokenizer, data.tokenizer
        if ours and theirs and ours is not theirs and ours.to_json() != theirs.to_json():
            raise UsageError(
                "The data has another tokenizer than the model, so their ids mean different text. "
                "Call data.follow(task.model.spec) first."
            )
        return replace(self, **{n: getattr(self, n) or getattr(data, n) for n in STORED})
