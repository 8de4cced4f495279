"""How a family is described: its options, our settings for them, and its weights' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from odeformer.pretrained.options import Options, unsupported
from odeformer.tasks.common.model import Model

Settings = dict[str, Any]
Weights = dict[str, Tensor]
# The start of our name: that of theirs. Of several between spaces, those that exist are joined.
Names = Mapping[str, str]

ACTIVATIONS = {  # theirs: ours
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
    "relu2": "relu2",
}
PROBLEMS = {  # by our kind of labels
    "classes": "single_label_classification",
    "tags": "multi_label_classification",
    "numbers": "regression",
}
LAST_TOKEN = {"causal": True, "pooling": "last"}  # how a decoder makes a vector of a text


@dataclass(frozen=True)
class Head:
    """One of a family's architectures.

    Attributes:
        names: Of its own weights.
        settings: Ours for it, from their config.
        pooler: Our settings that keep a bare one's pooler for the way back, from their config.
    """

    model: type[Model]
    names: Names = field(default_factory=dict)
    settings: Callable[[Any], Settings] = lambda config: {}
    pooler: Callable[[Any], Settings] = lambda config: {}

    @property
    def classifies(self) -> bool:
        return "head." in self.names

    @property
    def bare(self) -> bool:
        return not self.classifies and "head.tokens" not in self.names


@dataclass(frozen=True, kw_only=True)
class Family:
    """Their weights go by their names in a state dict, without the prefix of the model's body.

    Attributes:
        heads: By architecture. A config that names none has the first.
        classifier: Our settings for the shape of its classifiers' heads.
        options: Those of its config, beside the ones that all families have.
        settings: Our model's settings from their config, beside width, heads and depth.
        outer: The names outside the layers.
        layer: The names within a layer, under `layers`.
        transposed: Whether the layers store their matrices as (in, out).
        optional_biases: For an option that leaves biases out when it is false, a pattern of ours.
        fit_positions: Puts their positions, among their weights, into the shape of ours.
        any_size: Whether it takes pictures of another size than its config says.
    """

    heads: Mapping[str, Head]
    classifier: Mapping[str, Any] = field(default_factory=dict)
    options: Options
    settings: Callable[[Any], Settings]
    outer: Names
    layers: str
    layer: Names
    transposed: bool = False
    optional_biases: Mapping[str, str] = field(default_factory=dict)
    fit_positions: Callable[[Weights, Any], None] = lambda weights, config: None
    any_size: bool = False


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
