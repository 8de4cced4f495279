"""The settings of a task's model around its transformer, which `TransformerConfig` describes."""

from dataclasses import dataclass
from functools import partial

from torch import nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.settings import check_settings, setting

FROM_DATA = " The command takes it from the data."
two_or_more = partial(checks.whole, least=2)
BARE = " A converted encoder without a head has 0."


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
