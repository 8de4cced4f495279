"""What an adapter says of a family: its options, our settings for them, and its weights' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from odeformer.errors import UsageError
from odeformer.models.base import Model

Settings = dict[str, Any]
Weights = dict[str, Tensor]
Names = Mapping[str, str | tuple[str, ...]]  # the start of our name: of theirs. Several are joined.

ACTIVATIONS = {  # theirs: ours
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}
PROBLEMS = {  # by our kind of labels
    "classes": "single_label_classification",
    "tags": "multi_label_classification",
    "numbers": "regression",
}


@dataclass(frozen=True)
class Head:
    """One of a family's architectures.

    Attributes:
        names: Of its own weights. Those in the body of their model start with `{prefix}`.
        settings: Ours for it, from their config.
        bare: Whether it is the body alone, whose weights have no prefix.
        spare: A pattern of weights that its files may hold and it never reads.
    """

    model: type[Model]
    names: Names = field(default_factory=dict)
    settings: Callable[[Any], Settings] = lambda config: {}
    bare: bool = False
    spare: str = ""

    @property
    def classifies(self) -> bool:
        return "head." in self.names


@dataclass(frozen=True, kw_only=True)
class Family:
    """Weights go by their names in the files, without `prefix`.

    Attributes:
        heads: By architecture. A config that names none has the first.
        classifier: Our settings for the shape of its classifiers' heads.
        options: The values that we reproduce, for each option that changes the result.
        known: The other options, which `settings` reads or which change no result.
        settings: Our model's settings from their config, beside width, heads and depth.
        outer: The names outside the layers.
        layer: The names within a layer, under `layers`.
        renamed: Patterns of the names that other versions of transformers write, and the usual.
        transposed: Whether the layers store their matrices as (in, out).
        zeros: For an option that leaves biases out when it is false, a pattern of those.
        spare: A pattern of what files may hold besides the weights that we read.
        arrive: Changes their weights in place, given their config and our model's settings.
        depart: Changes them back, given their config.
        any_size: Whether it takes pictures of another size than its config says.
    """

    heads: Mapping[str, Head]
    classifier: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, tuple[Any, ...]]
    known: str
    settings: Callable[[Any], Settings]
    prefix: str
    outer: Names
    layers: str
    layer: Names
    renamed: Mapping[str, str] = field(default_factory=dict)
    transposed: bool = False
    zeros: Mapping[str, str] = field(default_factory=dict)
    spare: str = ""
    arrive: Callable[[Weights, Any, Settings], None] = lambda weights, config, settings: None
    depart: Callable[[Weights, Any], None] = lambda weights, config: None
    any_size: bool = False


def unsupported(option: str, value: Any, reason: str) -> UsageError:
    return UsageError(f"The model has {option}={value}, which is not supported. {reason}")


def text_sizes(config: Any) -> Settings:
    return {
        "vocab_size": config.vocab_size,
        "context": config.max_position_embeddings,
        "tied_head": bool(config.tie_word_embeddings),
    }


def text_labels(config: Any) -> Settings:
    count, problem = config.num_labels, config.problem_type
    if problem == "regression" and count > 1:
        raise unsupported("problem_type", problem, f"It must give one number, not {count}.")
    kind = "tags" if problem == PROBLEMS["tags"] else "numbers" if count == 1 else "classes"
    return {"num_classes": count, "labels": kind}
