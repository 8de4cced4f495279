"""A model that improves its answer round by round, and knows when to stop."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.export.signature import Signature
from odeformer.integrate.recording import recording
from odeformer.integrate.solution import Stats
from odeformer.integrate.solver import Solver
from odeformer.settings import values_of
from odeformer.tasks.common.model import Model
from odeformer.tasks.problems.answers import Answering
from odeformer.tasks.problems.calibration import Calibration
from odeformer.tasks.problems.cells import CellEmbedding, Halting, group_bias
from odeformer.tasks.problems.config import ReasonerConfig, probability
from odeformer.tasks.problems.exporting import round_signature
from odeformer.tasks.problems.neighbourhood import near_round
from odeformer.tasks.problems.notation.graphs import GraphNotation
from odeformer.tasks.problems.notation.layouts import LAYOUTS, Cells
from odeformer.tasks.problems.notation.sudoku import SudokuNotation
from odeformer.tasks.problems.notation.symbols import MOST_ATTENDED, Notation
from odeformer.tasks.problems.search import Each, Passes, Problems, Result, Search, Watch
from odeformer.tasks.problems.shapes import in_parts
from odeformer.tasks.problems.verifier import Verifier
from odeformer.tasks.problems.ways import WAY_DEFAULTS, way_of
from odeformer.transformer.config import NEAR_BLOCKS, square
from odeformer.transformer.loop import check_halting, one_round
from odeformer.transformer.modes import without_dropout
from odeformer.transformer.neighbours import check_edges
from odeformer.transformer.products import Linear

_NOTATIONS = {"symbols": Notation, "sudoku": SudokuNotation, "graph": GraphNotation}


class Reasoner(Answering, Model):
    """Maps ids (batch, cells) or (batch, rows, columns) to logits for each cell. -1 is padding.

    With several `tracks`, those are a last axis of the ids.

    Attributes:
        notation: How texts become ids, and logits texts.
        way: Its way of answering, with that way's settings.
        calibration: How far its confidence is trusted.
    """

    task = "Reasoning"
    config_class = ReasonerConfig
    notation: Notation | None

    def __init__(self, **settings: Any) -> None:
        of_way = {name: settings.pop(name) for name in WAY_DEFAULTS if name in settings}
        super().__init__(**square(settings) if settings.get("grid") else settings)
        config, dim, block = self.config, self.encoder.config.dim, self.encoder.config.block
        if (config.reach == "near") != (block == "near") or (config.reach == "near" and config.box):
            raise UsageError(
                "reach=near is block=near, and takes no box. Leave one of those settings out."
            )
        if config.graph and block not in NEAR_BLOCKS and not callable(block):
            raise UsageError(f"block={block} reads no edges. For graphs, leave it out.")
        entry, self.norm = self.end_norms()
        # Heads that follow boxes need no other notion of place, and neighbours must have none.
        placeless = isinstance(config.grid, bool) or config.box or config.reach == "near"
        size = None if placeless else config.grid
        self.embedding = CellEmbedding(config.vocab_size, config.tracks, dim, size, entry)
        self.head = Linear(dim, config.num_classes)
        self.feedback = Linear(config.num_classes, dim, bias=False)
        self.halting = Halting(dim)
        self.way, self.calibration = way_of(config.answers, of_way), Calibration()
        verifies = self.way.has_verifier and config.layout != "free"  # whose cells shift
        self.verifier = Verifier(config, self.encoder.config.kinds_of_edge) if verifies else None

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | values_of(self.way)

    @property
    def layout(self) -> type[Cells]:
        return LAYOUTS[self.config.layout]

    @property
    def state_width(self) -> int:
        return self.way.state_width(self)

    def forward(
        self,
        ids: Tensor,
        state: Tensor | None = None,
        edges: Tensor | None = None,
        fixed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One round: the logits, the next state, and the probability that all cells are right.

        Args:
            ids: The inputs.
            state: The shape of the cells, then `state_width`. It starts at zero.
            edges: For graphs, (batch, edges, 3): a node, the node that reads it, and a kind.
            fixed: With many answers, the symbol of each cell that is fixed, and otherwise -1.
        """
        problems = self.embed(ids, edges)
        shape = (ids.shape[0], *problems.shape, self.state_width)
        if state is not None and state.shape != shape:
            raise UsageError(f"state must have the shape {shape}, not {tuple(state.shape)}.")
        if fixed is not None and not self.way.takes_fixed:
            raise UsageError("fixed is for a model with answers='many'.")
        state = (problems.inputs.new_zeros(shape) if state is None else state).flatten(1, -2)
        fixed = None if fixed is None else fixed.flatten(1)
        logits, state, log_confidence = self.way.call(self, problems, state, fixed)
        confidence = (self.calibration.caution * log_confidence).exp()
        return logits.unflatten(1, problems.shape), state.reshape(shape), confidence

    @torch.no_grad()
    def think(
        self,
        ids: Tensor,
        rounds: int | None = None,
        confidence: float | None = None,
        watch: Watch | None = None,
        *,
        edges: Tensor | None = None,
        solver: Solver | None = None,
        passes: Passes | None = None,
        seed: int = 0,
    ) -> Result:
        """The logits where each input halted, its count of rounds, and its confidence.

        The confidence is 0 for an answer that has not come to rest. An input that restarts and
        never halts gets the logits of its surest attempt.

        Args:
            ids: The inputs.
            rounds: The most that an input gets; by default the model's `test_rounds`.
            confidence: An input halts when the model is this sure of it; 1 for never.
            watch: Called after each round with the logits and confidence of those that ran.
            edges: Those of graphs.
            solver: For this call alone.
            passes: From an input's row and the ids of an answer, whether that is right. The
                confidence is then 1 or 0.
            seed: Another one leads to another answer, where there are several.
        """
        check_halting(self)
        bar, real = self.bar(confidence, passes is not None), self.real_cells(ids)
        halts = (self.config.confidence if confidence is None else confidence) < 1
        edges = self._checked_edges(edges, real)

        def run(ids: Tensor, edges: Tensor | None, rows: Sequence[int]) -> Result:
            problems = self.embed(ids, edges)._replace(solver=solver)
            cells, places = problems.real.sum(1), torch.tensor(rows, device=ids.device)
            each = Each(problems=problems, places=places, cautions=self.calibration.cautions(cells))
            each.limits = self.most_rounds(cells, rounds, checked=passes is not None)
            result = self.way.think(Search(self, bar, halts, seed, passes, watch), each)
            return result._replace(logits=result.logits.unflatten(1, problems.shape))

        with without_dropout(self.modules()), recording() as record:
            if watch is not None or not isinstance(self.config.grid, bool):
                result = run(ids, edges, range(len(ids)))
            else:
                result = Result(*in_parts(run, ids, edges, real))
        self.encoder.stats = Stats(record.nfe)
        return result

    def real_cells(self, ids: Tensor) -> Tensor:
        """False for padding, in the shape of the cells."""
        _check_ids(ids, self.config)
        return (ids if self.config.tracks == 1 else ids[..., 0]) >= 0

    def answer_cells(self, logits: Tensor, ids: Tensor) -> Tensor:
        """What the logits say, in the form of the targets."""
        real = self.real_cells(ids)
        return self.layout.answer(logits.flatten(1, -2), real.flatten(1)).view_as(real)

    def bar(self, confidence: float | None = None, checked: bool = False) -> float:
        """What counts as sure, even with halting off. With a checker, only passing does."""
        if confidence is not None:
            probability("confidence", confidence)
        bars = confidence, self.config.confidence, ReasonerConfig.confidence
        return 1 if checked else next(bar for bar in bars if bar is not None and bar < 1)

    def most_rounds(self, cells: Tensor, rounds: int | None, checked: bool) -> Tensor:
        """For inputs of so many cells."""
        if rounds is not None:
            checks.whole("rounds", rounds)
        if given := rounds or self.config.test_rounds:
            return torch.full_like(cells, given)
        more = (cells - (self.calibration.trained_cells or 0)).clamp(min=0)
        return self.way.most_rounds(more, self.config.base_rounds, checked)

    def embed(self, ids: Tensor, edges: Tensor | None) -> Problems:
        config, real = self.config, self.real_cells(ids)
        shape, real = tuple(real.shape[1:]), real.flatten(1)
        if _is_eager(ids) and config.reach == "all" and real.shape[1] > MOST_ATTENDED:
            raise UsageError(
                f"An input has {real.shape[1]:,} cells. With reach=all each looks at every other, "
                f"so the most is {MOST_ATTENDED:,}. Train with --model.reach near."
            )
        edges = self._checked_edges(edges, real)
        inputs = self.embedding(ids.clamp(min=0)).flatten(1, -2)
        return Problems(ids.flatten(1, len(shape)), inputs, real, edges, shape)

    def advance(
        self, problems: Problems, state: Tensor, answer: Tensor, moving: Tensor | None = None
    ) -> Tensor:
        """A round of a `Loop`, whose inputs also hold the `answer` so far, a weight a symbol."""
        config, real = self.config, problems.real
        inputs = problems.inputs + 3 * self.feedback(answer)
        keywords: dict[str, Any] = {"grid": problems.shape} if config.grid else {}
        keywords |= {"edges": problems.edges} if config.graph else {}
        keywords |= {"solver": problems.solver} if problems.solver else {}
        if config.reach == "near":
            return near_round(self, inputs, state, keywords | {"attention_mask": real}, moving)
        if not _is_eager(real) or not real.all():
            keywords["attention_mask"] = real
        if config.box is not None:
            bias = group_bias(config.grid, config.box, self.encoder.config.heads, real.device)
            keywords["attention_bias"] = bias
        return one_round(self.encoder, self.norm, inputs, state, keywords)

    def export_signature(self) -> Signature:
        return round_signature(self)

    def description(self) -> dict[str, Any]:
        stored = None
        if (notation := self.notation) is not None:
            kinds = {kind: name for name, kind in _NOTATIONS.items()}
            stored = {"kind": kinds[type(notation)], **asdict(notation)}
        return super().description() | {"notation": stored, "calibration": asdict(self.calibration)}

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        model = super().from_description(described)
        model.calibration = Calibration(**described.get("calibration", {}))
        if stored := dict(described.get("notation") or {}):
            checks.one_of("notation", stored.get("kind"), _NOTATIONS)
            stored["layout"] = model.layout(**stored["layout"])
            model.notation = _NOTATIONS[stored.pop("kind")](**stored)
        return model

    def _checked_edges(self, edges: Any, real: Tensor) -> Tensor | None:
        if self.config.graph:
            check_edges(edges, real.shape[0], real.shape[1], self.encoder.config.kinds_of_edge)
            return edges.to(real.device).expand(real.shape[0], -1, -1)
        if edges is not None:
            raise UsageError("edges are for a model that was built with graph=True.")
        return None


def _is_eager(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not tensor.is_meta


def _check_ids(ids: Tensor, config: ReasonerConfig) -> None:
    axes: list[Any] = ["rows", "columns"] if config.grid is True else config.grid or ["cells"]
    axes = ["batch", *axes, *[config.tracks] * (config.tracks > 1)]
    whole = isinstance(ids, Tensor) and ids.dtype in (torch.int, torch.long)
    if (
        not whole
        or ids.ndim != len(axes)
        or any(isinstance(n, int) and n != size for n, size in zip(axes, ids.shape, strict=True))
    ):
        got = f"{ids.dtype} {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise UsageError(
            f"With grid={config.grid}, ids must be whole numbers of shape "
            f"({', '.join(map(str, axes))}), not {got}. model.preprocess makes them."
        )
    if _is_eager(ids) and ids.numel() and (highest := int(ids.max())) >= config.vocab_size:
        raise UsageError(f"With vocab_size={config.vocab_size}, an id cannot be {highest}.")
