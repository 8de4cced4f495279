"""The settings of the text models, beside those of their transformers."""

from dataclasses import MISSING, dataclass
from functools import partial

import torch

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.labels import KINDS
from odeformer.settings import setting
from odeformer.tasks.common.config import BARE, FROM_DATA, ModelConfig, two_or_more
from odeformer.transformer.activations import ACTIVATIONS, GATED

HEAD_ACTIVATIONS = {"tanh": torch.tanh} | {k: f for k, f in ACTIVATIONS.items() if k not in GATED}


@dataclass(frozen=True, kw_only=True)
class TextConfig(ModelConfig):
    vocab_size: int = setting(MISSING, f"The number of token ids.{FROM_DATA}", two_or_more)
    context: int = setting(MISSING, f"The most tokens seen at once.{FROM_DATA}", checks.whole)
    sliding: bool = setting(
        True, "With rotary: whether, in a longer text, a token sees only the last `context`."
    )
    tied_head: bool = setting(True, "Whether a head over tokens shares the embedding's vectors.")
    token_types: int | None = setting(
        None, "BERT's vectors for the texts of a pair. Each token gets the first.", checks.whole
    )
    pooling: str = setting(
        "mean",
        "Which tokens' states make a text's vector: mean, first or last.",
        partial(checks.one_of, valid=("mean", "first", "last")),
    )
    unit_vectors: bool = setting(False, "Whether a text's vector is scaled to a length of 1.")
    head_activation: str | None = setting(
        None,
        "As in BERT, a square matrix and this activation come before the head.",
        partial(checks.one_of, valid=HEAD_ACTIVATIONS),
    )


@dataclass(frozen=True, kw_only=True)
class TextClassifierConfig(TextConfig):
    num_classes: int = setting(
        MISSING,
        f"The number of classes or tags, or 1 for numbers.{FROM_DATA}{BARE}",
        partial(checks.whole, least=0),
    )
    labels: str = setting(
        "classes", f"classes, numbers or tags.{FROM_DATA}", partial(checks.one_of, valid=KINDS)
    )
    label_mean: float = setting(0.0, f"For numbers: what an output of 0 stands for.{FROM_DATA}")
    label_scale: float = setting(
        1.0, f"For numbers: their standard deviation.{FROM_DATA}", checks.positive
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.non_negative("The size of label_mean", abs(self.label_mean))
        if self.labels == "classes" and self.num_classes:
            two_or_more("num_classes", self.num_classes)
        elif self.labels == "numbers" and self.num_classes != 1:
            raise UsageError(f"For numbers, num_classes must be 1, not {self.num_classes}.")


@dataclass(frozen=True, kw_only=True)
class TokenConfig(TextConfig):
    """Of a model that predicts tokens."""

    head_projection: bool = setting(True, "Whether a square matrix comes before the head.")
    head_bias: bool = setting(True, "Whether each logit has a bias.")


@dataclass(frozen=True, kw_only=True)
class LanguageConfig(TokenConfig):
    rounds: int | None = setting(
        None, "For a looped model: each update draws up to so many rounds.", checks.whole
    )
    graded_rounds: int = setting(2, "So many of the last rounds carry a gradient.", checks.whole)
    test_rounds: int | None = setting(
        None, "The most rounds in validation and use; by default, rounds.", checks.whole
    )
    settle: float = setting(
        0.0,
        "In validation and use, a token leaves once a round moves it by less; 0 for never.",
        checks.non_negative,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("graded_rounds", "test_rounds", "settle") if self.rounds is None else ():
            if getattr(self, name) != getattr(LanguageConfig, name):
                raise UsageError(f"{name} is for a looped model. Give rounds too, such as 6.")


@dataclass(frozen=True, kw_only=True)
class MaskedConfig(TokenConfig):
    mask_id: int | None = setting(
        None,
        f"The id that hides a token; by default the last.{FROM_DATA}",
        partial(checks.whole, least=0),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._default_to_last_id("mask_id", self.vocab_size)


@dataclass(frozen=True, kw_only=True)
class TranslatorConfig(TokenConfig):
    end_id: int | None = setting(
        None,
        f"The id that ends a sentence; by default the last.{FROM_DATA}",
        partial(checks.whole, least=0),
    )

    length_ratio: float = setting(
        2.0,
        f"A translation has at most this times its source's tokens, and ten more.{FROM_DATA}",
        checks.positive,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._default_to_last_id("end_id", self.vocab_size)
