"""A model that improves its answer round by round, and knows when to stop."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.fields.config import square
from odeformer.inputs.notation import Notation, stacked
from odeformer.inputs.report import shortened
from odeformer.inputs.sudoku import SudokuNotation
from odeformer.models.base import Model
from odeformer.models.cells import CellEmbedding, Halting, group_bias
from odeformer.models.config import ModelConfig
from odeformer.models.loop import check_halting, one_round, run_rounds
from odeformer.models.restarts import Attempts, noise_at
from odeformer.settings import setting

_FROM_DATA = " The command takes it from the data."
_CELLS_AT_ONCE = 8192
_NOTATIONS = {"symbols": Notation, "sudoku": SudokuNotation}


def _probability(name: str, value: Any) -> None:
    checks.non_negative(name, value)
    if value > 1:
        raise UsageError(f"{name} is a probability from 0 to 1, such as 0.9, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ReasonerConfig(ModelConfig):
    vocab_size: int = setting(None, f"The number of input ids.{_FROM_DATA}", checks.whole)
    num_classes: int = setting(
        None, f"The number of target ids; by default as many.{_FROM_DATA}", checks.whole
    )
    grid: bool | list[int] = setting(
        False,
        f"false for sequences, true for grids, or all grids' size.{_FROM_DATA}",
        checks.grid_size,
    )
    box: list[int] | None = setting(
        None,
        f"Heads then look along rows, columns and boxes of this size.{_FROM_DATA}",
        checks.grid_size,
    )
    test_rounds: int = setting(64, "The most rounds in validation and use.", checks.whole)
    confidence: float = setting(
        0.9, "An input halts when the model is this sure of it; 1 for never.", _probability
    )
    patience: int | None = setting(
        None, "In use, an input restarts after so many rounds without being sure.", checks.whole
    )
    noise: float = setting(1.5, "The size of the noise that a restart adds.", checks.non_negative)
    boldness: float = setting(
        2.0, "After a restart, logits are fed back as this many times larger.", checks.positive
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("vocab_size", self.vocab_size)
        object.__setattr__(self, "num_classes", self.num_classes or self.vocab_size)
        if not isinstance(self.grid, bool):
            object.__setattr__(self, "grid", list(self.grid))
        if self.box is not None and (isinstance(self.grid, bool) or isinstance(self.box, bool)):
            raise UsageError("box is [rows, columns], and needs a grid of one size, such as [9,9].")


class Thought(NamedTuple):
    logits: Tensor  # of each cell
    rounds: Tensor
    confidence: Tensor


class Answer(NamedTuple):
    """`unsure` marks one that the model never became sure of."""

    input: str
    output: str
    rounds: int
    confidence: float
    unsure: bool


class Reasoner(Model):
    """Maps ids (batch, cells) or (batch, rows, columns) to logits for each cell. -1 is padding.

    Attributes:
        notation: How texts become ids, and logits texts.
    """

    task = "Reasoning"
    config_class = ReasonerConfig
    notation: Notation | None

    def __init__(self, **settings: Any) -> None:
        super().__init__(**square(settings))
        config, dim = self.config, self.encoder.config.dim
        entry, self.norm = self.end_norms()
        # Heads that follow boxes need no other notion of place, and learn faster without one.
        placed = None if isinstance(config.grid, bool) or config.box else config.grid
        self.embedding = CellEmbedding(config.vocab_size, dim, placed, entry)
        self.head = nn.Linear(dim, config.num_classes)
        self.feedback = nn.Linear(config.num_classes, dim, bias=False)
        self.halting = Halting(dim)

    def forward(self, ids: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """One round: the logits, the next state, and the probability that all cells are right.

        A state has the shape of the ids, then `dim`. It starts at zero.
        """
        logits, state, log_sure = self.round(ids, state)
        return logits, state, log_sure.exp()

    def round(self, ids: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """As the call, with the probability's logarithm."""
        inputs, keywords = self._enter(ids)
        shape = (*ids.shape, inputs.shape[-1])
        if state is not None and state.shape != shape:
            raise UsageError(f"state must have the shape {shape}, not {tuple(state.shape)}.")
        state = self._advance(inputs, None if state is None else state.flatten(1, -2), **keywords)
        logits, log_sure = self._read(state, ids)
        return logits, state.reshape(shape), log_sure

    @torch.no_grad()
    def think(
        self,
        ids: Tensor,
        rounds: int | None = None,
        confidence: float | None = None,
        watch: Callable[[Tensor, Tensor], None] | None = None,
    ) -> Thought:
        """The logits where each input halted, its count of rounds, and its confidence.

        An input that restarts and never halts gets those of its surest attempt.

        Args:
            ids: The inputs.
            rounds: The most that an input gets; by default the model's `test_rounds`.
            confidence: An input halts when the model is this sure of it; 1 for never.
            watch: Called after each round with the logits and confidence of those that ran.
        """
        config = self._with(rounds, confidence)
        inputs, keywords = self._enter(ids)
        attempts = Attempts(len(ids), inputs.device)
        rows, sure = torch.arange(len(ids), device=ids.device), inputs.new_zeros(len(ids))
        made, bar = 0, self._bar(confidence)

        def advance(inputs: Tensor, state: Tensor | None, **keywords: Any) -> Tensor:
            nonlocal made
            if state is not None and config.patience and made % config.patience == 0:
                stuck = sure < bar
                attempts.end(rows[stuck])
                noise = config.noise * noise_at(made, ids.shape[1:], state)
                state = state + stuck[:, None, None] * noise
            made += 1
            boldness = torch.where(attempts.restarted[rows], config.boldness, 1)[:, None, None]
            return self._advance(inputs, state, boldness.to(inputs.dtype), **keywords)

        def halt(state: Tensor, running: Tensor) -> Tensor:
            nonlocal rows, sure
            logits, log_sure = self._read(state, ids[running])
            attempts.note(running, logits, log_sure)
            if watch is not None:
                watch(attempts.logits[running], attempts.log_sure[running].exp())
            stops = (log_sure.exp() >= config.confidence) & (config.confidence < 1)
            rows, sure = running[~stops], log_sure.exp()[~stops]
            return stops

        check_halting(self)
        _, counts = run_rounds(advance, inputs, config.test_rounds, halt, keywords)
        return Thought(attempts.logits, counts, attempts.log_sure.exp())

    def preprocess(self, inputs: Sequence[str], places: Sequence[str] | None = None) -> Tensor:
        """Texts as a batch of ids, read as they were in training."""
        return self._batch(self._canvases(inputs, places))

    def answers(
        self,
        inputs: Sequence[str],
        rounds: int | None = None,
        confidence: float | None = None,
        places: Sequence[str] | None = None,
    ) -> list[Answer]:
        """For each text its `input`, `output`, `rounds`, `confidence`, and whether it is `unsure`.

        `places` name the inputs in messages. With halting off, the model's own bar judges them.
        """
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        canvases, notation = self._canvases(inputs, places), self._notation()
        bar, found = self._bar(confidence), {}
        for rows in _batches([canvas.size for canvas in canvases]):
            ids = self._batch([canvases[n] for n in rows])
            logits, counts, sure = self.think(ids, rounds, confidence)
            cells = logits.argmax(-1).masked_fill(ids < 0, -1).cpu().numpy()
            for n, own, count, chance in zip(rows, cells, counts.tolist(), sure, strict=True):
                output = notation.written(notation.symbols(own), inputs[n])
                found[n] = Answer(inputs[n], output, count, float(chance), not chance >= bar)
        return [found[n] for n in range(len(inputs))]

    def predict(
        self, inputs: Sequence[str], rounds: int | None = None, confidence: float | None = None
    ) -> list[str]:
        """Each input's output, written as the input was. It warns if it is unsure of any."""
        answers = self.answers(inputs, rounds, confidence)
        if unsure := [n for n, answer in enumerate(answers) if answer.unsure]:
            warnings.warn(
                f"The model is unsure of {len(unsure)} of {len(answers)} outputs, such as the one "
                f"at index {unsure[0]}. Give it more rounds; model.answers marks each.",
                stacklevel=2,
            )
        return [answer.output for answer in answers]

    def description(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in _NOTATIONS.items()}
        stored = self.notation and {"kind": kinds[type(self.notation)], **asdict(self.notation)}
        return super().description() | {"notation": stored}

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        model = super().from_description(described)
        if stored := dict(described.get("notation") or {}):
            checks.one_of("notation", stored.get("kind"), _NOTATIONS)
            model.notation = _NOTATIONS[stored.pop("kind")](**stored)
        return model

    def _with(self, rounds: int | None, confidence: float | None) -> Any:
        """The config, with those of the two that are given."""
        if rounds is not None:
            checks.whole("rounds", rounds)
        given = {"test_rounds": rounds, "confidence": confidence}
        return replace(self.config, **{k: v for k, v in given.items() if v is not None})

    def _bar(self, confidence: float | None) -> float:
        """What counts as sure, even with halting off."""
        bars = self._with(None, confidence), self.config, ReasonerConfig
        return next(config.confidence for config in bars if config.confidence < 1)

    def _enter(self, ids: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The inputs of each round, and the transformer's keywords."""
        config = self.config
        padded = _checked_padding(ids, config)
        inputs = self.embedding(ids.clamp(min=0)).flatten(1, -2)
        keywords: dict[str, Any] = {"grid": tuple(ids.shape[1:])} if config.grid else {}
        if padded:
            keywords["attention_mask"] = ids.flatten(1) >= 0
        if config.box is not None:
            bias = group_bias(config.grid, config.box, self.encoder.config.heads, ids.device)
            keywords["attention_bias"] = bias
        return inputs, keywords

    def _advance(
        self, inputs: Tensor, state: Tensor | None, boldness: Tensor | float = 1, **keywords: Any
    ) -> Tensor:
        """A round of a `Loop`, whose inputs also hold the answer so far."""
        state = torch.zeros_like(inputs) if state is None else state
        inputs = inputs + 3 * self.feedback((boldness * self.head(state)).softmax(-1))
        return one_round(self.encoder, self.norm, inputs, state, keywords)

    def _read(self, state: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head(state)
        log_sure = self.halting(state, logits, ids.flatten(1) >= 0)
        return logits.unflatten(1, ids.shape[1:]), log_sure

    def _notation(self) -> Notation:
        if self.notation is None:
            raise UsageError("This model was trained on ids and knows no symbols. Give it ids.")
        return self.notation

    def _canvases(self, inputs: Sequence[str], places: Sequence[str] | None) -> list[Any]:
        notation, canvases = self._notation(), []
        for n, text in enumerate([inputs] if isinstance(inputs, str) else inputs):
            if not isinstance(text, str):
                raise UsageError(f"An input is a text, not a {type(text).__name__}.")
            where = f"The input in {places[n]}" if places else f"The input {shortened(text)!r}"
            canvases.append(notation.input_ids(notation.board(text, where), where))
        return canvases

    def _batch(self, canvases: list[Any]) -> Tensor:
        return torch.from_numpy(stacked(canvases)).to(self.head.weight.device)


def _batches(sizes: list[int]) -> Iterator[list[int]]:
    """Inputs of like size together."""
    rows: list[int] = []
    for n in sorted(range(len(sizes)), key=sizes.__getitem__):
        if rows and (len(rows) + 1) * sizes[n] > _CELLS_AT_ONCE:
            yield rows
            rows = []
        rows.append(n)
    if rows:
        yield rows


def _checked_padding(ids: Tensor, config: ReasonerConfig) -> bool:
    """Whether the ids may hold padding."""
    fixed = not isinstance(config.grid, bool)
    whole = isinstance(ids, Tensor) and ids.dtype in (torch.int, torch.long)
    if (
        not whole
        or ids.ndim != 2 + bool(config.grid)
        or (fixed and [*ids.shape[1:]] != config.grid)
    ):
        axes = "{}, {}".format(*config.grid) if fixed else "rows, columns"  # type: ignore[misc]
        got = f"{ids.dtype} {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise UsageError(
            f"With grid={config.grid}, ids must be whole numbers of shape (batch, "
            f"{axes if config.grid else 'cells'}), not {got}. model.preprocess makes them."
        )
    if torch.compiler.is_compiling() or ids.is_meta or not ids.numel():
        return True
    low, high = map(int, ids.aminmax())
    if high >= config.vocab_size:
        raise UsageError(f"With vocab_size={config.vocab_size}, an id cannot be {high}.")
    return low < 0
