"""What the tasks' models share."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import nn

from odeformer.errors import UsageError
from odeformer.files.preprocessing import Preprocessing
from odeformer.integrate.solution import Stats
from odeformer.integrate.solver import Solver
from odeformer.settings import values_of
from odeformer.tasks.common.config import ModelConfig
from odeformer.tasks.common.seen import SEEN, Seen, by_name, keep, read_seen
from odeformer.tasks.common.spec import LABELS, STORED, InputSpec
from odeformer.transformer.hub import Shareable
from odeformer.transformer.model import ODETransformer
from odeformer.transformer.solvers import ode_transformers


class Model(Shareable):
    """A transformer with its embedding and head.

    Its keywords are the fields of `config_class`, and the transformer's that are not `fixed`.

    Attributes:
        task: The public name of the task that trains it, which stored files call it by.
        classes: The name of each logit, for a classifier.
        tokenizer: What turns text into its token ids, for a text model.
        preprocessing: What turns pictures into its input, for a pretrained image model.
        white: The value that is white in pictures of more than 8 bits, by their kind.
        base_model: The Hub name of the model that it descends from.
        origin: For a converted model, what transformers needs to take it back.
        seen: The records of the data that it trained on, by name, the latest first. One that it
            knows only by name is empty.
    """

    classes: list[str] | None
    tokenizer: Any
    preprocessing: Preprocessing | None
    white: dict[str, float] | None
    config_class: ClassVar[type[ModelConfig]]
    fixed: ClassVar[Mapping[str, Any]] = {
        "causal": False,
        "cross_attention": False,
        "condition_dim": None,
    }
    least_rotary_width: ClassVar[int] = 2  # of a head: rotary turns a pair for each axis

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        names = settings.keys() & {declared.name for declared in fields(self.config_class)}
        self.config: Any = self.config_class(**{name: settings.pop(name) for name in names})
        self.encoder = ODETransformer(**self.transformer_settings(settings))
        if self.encoder.config.rotary and self.encoder.config.head_width < self.least_rotary_width:
            raise UsageError(
                f"For {self.task}, rotary needs heads at least {self.least_rotary_width} wide, not "
                f"{self.encoder.config.head_width}. Raise dim or head_dim, or take fewer heads."
            )
        self.spec = InputSpec()
        self.base_model: str | None = None
        self.origin: dict[str, Any] | None = None
        self.seen: dict[str, Seen] = {}

    def transformer_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """From the keywords that are not its config's."""
        return dict(**self.fixed, **given)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that build it again as it is now, but for the solver."""
        settings = values_of(self.config) | ode_transformers(self)[0].config.settings()
        if "num_classes" in settings:  # a user may have put another head on
            settings["num_classes"] = getattr(self.head, "out_features", settings["num_classes"])
        return {name: value for name, value in settings.items() if name not in self.fixed}

    @property
    def spec(self) -> InputSpec:
        """How its inputs are read. Setting it takes the classes, tokenizer and preprocessing."""
        sizes = ("schema", "image_size", "channels", "vocab_size", "context", *LABELS)
        return InputSpec(
            **{name: getattr(self, name) for name in STORED},
            keeps_context=self.config.pretrained,
            window=getattr(self, "window", None),
            **{name: getattr(self.config, name) for name in sizes if hasattr(self.config, name)},
        )

    @spec.setter
    def spec(self, spec: InputSpec) -> None:
        for name in STORED:
            setattr(self, name, getattr(spec, name))

    def description(self) -> dict[str, Any]:
        conventions = self.tokenizer and self.tokenizer.conventions
        return {
            "task": self.task,
            "base_model": self.base_model,
            "settings": self.settings,
            **{name: getattr(self, name) for name in STORED},
            "preprocessing": self.preprocessing and asdict(self.preprocessing),
            "tokenizer": self.tokenizer is not None,
            "conventions": conventions and asdict(conventions),
            "origin": self.origin,
            "seen": list(self.seen),
        }

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        model = super().from_description(described)
        for name in ("base_model", "origin", *STORED):
            if name != "tokenizer":  # which has a file of its own
                setattr(model, name, described.get(name))
        if described.get("preprocessing"):
            model.preprocessing = Preprocessing(**described["preprocessing"])
        return model

    def write_files(self, folder: Path) -> None:
        for name, record in self.seen.items():
            keep(name, record)

    def read_files(self, folder: Path, described: dict[str, Any]) -> None:
        self.seen = {name: {} for name in described.get("seen", ())}
        with suppress(UsageError):  # the model itself is whole without it
            self.seen = by_name(read_seen(folder / SEEN)) or self.seen

    def end_norms(self) -> tuple[nn.Module, nn.Module]:
        """New norms for before and after the solve. A post-norm block ends in its own."""
        dim = self.encoder.config.dim
        entry = self.config.make_norm(dim) if self.config.entry_norm else nn.Identity()
        normed = self.encoder.config.block == "post-norm"
        return entry, nn.Identity() if normed else self.config.make_norm(dim)

    def require_head(self) -> None:
        if getattr(self.config, "num_classes", None) == 0:
            raise UsageError(
                "This model has num_classes=0: it is an encoder without a head. odeformer embed "
                "gives its vectors, and odeformer fit --init trains a head on it."
            )

    @property
    def solver(self) -> Solver:
        """Set it to run the same weights another way."""
        return ode_transformers(self)[0].solver

    @solver.setter
    def solver(self, solver: Solver) -> None:
        for transformer in ode_transformers(self):
            transformer.solver = solver

    def compile(self, **options: Any) -> None:
        """Compile each transformer's field in place, with the options of `torch.compile`."""
        for transformer in ode_transformers(self):
            transformer.compile(**options)

    @property
    def stats(self) -> Stats:
        """The evaluations of the latest call, over all its solves."""
        parts = [transformer.stats for transformer in ode_transformers(self)]
        return Stats(sum(s.nfe for s in parts), sum(s.nfe_backward for s in parts))
