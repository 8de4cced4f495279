"""The settings of a task's model around its transformer, which `TransformerConfig` describes."""

from dataclasses import MISSING, dataclass
from functools import partial

import torch
from torch import nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.fields.activations import ACTIVATIONS, GATED
from odeformer.inputs.images import as_size
from odeformer.inputs.labels import KINDS
from odeformer.settings import check_settings, setting

_FROM_DATA = " The command takes it from the data."
_two_or_more = partial(checks.whole, least=2)
_BARE = " A converted encoder without a head has 0."
HEAD_ACTIVATIONS = {"tanh": torch.tanh} | {k: f for k, f in ACTIVATIONS.items() if k not in GATED}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    entry_norm: bool = setting(
        True, "Whether a norm comes before the solve, where a tiny state is stiff."
    )
    end_norm: str = setting(
        "layer",
        "The kind of norm before and after the solve: layer, rms or none.",
        partial(checks.one_of, valid=("layer", "rms", "none")),
    )
    end_norm_eps: float = setting(1e-5, "Their epsilon.", checks.positive)
    pretrained: bool = setting(
        False, "Whether --init from it keeps its context and takes a low lr."
    )

    def __post_init__(self) -> None:
        check_settings(self)

    def make_norm(self, dim: int) -> nn.Module:
        kind = {"layer": nn.LayerNorm, "rms": nn.RMSNorm, "none": nn.Identity}[self.end_norm]
        return kind(dim, self.end_norm_eps)

    def _default_to_last_id(self, name: str, vocab_size: int) -> None:
        if (value := getattr(self, name)) is None:
            object.__setattr__(self, name, vocab_size - 1)
        elif value >= vocab_size:
            raise UsageError(f"{name} must be below vocab_size={vocab_size}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class ImageConfig(ModelConfig):
    num_classes: int = setting(
        MISSING, f"The number of classes.{_FROM_DATA}{_BARE}", partial(checks.whole, least=0)
    )
    image_size: int | list[int] = setting(MISSING, f"A side, or [height, width].{_FROM_DATA}")
    channels: int = setting(3, f"1 for grey, 3 for colour.{_FROM_DATA}", checks.whole)
    tokenizer: str = setting(
        "conv",
        "conv, convolutions with attention pooling, or patch, with a class token.",
        partial(checks.one_of, valid=("conv", "patch")),
    )
    patch_size: int | None = setting(
        None, "Pixels a side for each token; by default for at most 8 × 8 tokens.", checks.whole
    )
    centre_pixels: bool = setting(True, "Whether values from 0 to 1 are spread from -2 to 2.")
    pool_patches: bool = setting(
        False, "Whether the head also reads the patches' mean, as DINOv2's."
    )
    pooler_width: int | None = setting(
        None, "Of a bare ViT's pooler, which only the way back to transformers needs.", checks.whole
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_classes:
            _two_or_more("num_classes", self.num_classes)
        object.__setattr__(self, "image_size", list(as_size(self.image_size)))


@dataclass(frozen=True, kw_only=True)
class TextConfig(ModelConfig):
    vocab_size: int = setting(MISSING, f"The number of token ids.{_FROM_DATA}", _two_or_more)
    context: int = setting(MISSING, f"The most tokens seen at once.{_FROM_DATA}", checks.whole)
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
        f"The number of classes or tags, or 1 for numbers.{_FROM_DATA}{_BARE}",
        partial(checks.whole, least=0),
    )
    labels: str = setting(
        "classes", f"classes, numbers or tags.{_FROM_DATA}", partial(checks.one_of, valid=KINDS)
    )
    label_mean: float = setting(0.0, f"For numbers: what an output of 0 stands for.{_FROM_DATA}")
    label_scale: float = setting(
        1.0, f"For numbers: their standard deviation.{_FROM_DATA}", checks.positive
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.non_negative("The size of label_mean", abs(self.label_mean))
        if self.labels == "classes" and self.num_classes:
            _two_or_more("num_classes", self.num_classes)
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
        f"The id that hides a token; by default the last.{_FROM_DATA}",
        partial(checks.whole, least=0),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._default_to_last_id("mask_id", self.vocab_size)


@dataclass(frozen=True, kw_only=True)
class TranslatorConfig(TokenConfig):
    end_id: int | None = setting(
        None,
        f"The id that ends a sentence; by default the last.{_FROM_DATA}",
        partial(checks.whole, least=0),
    )

    length_ratio: float = setting(
        2.0,
        f"A translation has at most this times its source's tokens, and ten more.{_FROM_DATA}",
        checks.positive,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._default_to_last_id("end_id", self.vocab_size)
