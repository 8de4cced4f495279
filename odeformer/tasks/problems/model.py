"""A model that improves its answer round by round, and knows when to stop."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.export.signature import Signature
from odeformer.integrate.solver import Solver, as_solver, step_count
from odeformer.tasks.common.checker import Check
from odeformer.tasks.common.model import Model
from odeformer.tasks.problems import candidates
from odeformer.tasks.problems.answers import Answer, Reader, as_batch, as_texts, encoded, like_sized
from odeformer.tasks.problems.backtracking import Backtracking
from odeformer.tasks.problems.cells import CellEmbedding, Halting, group_bias
from odeformer.tasks.problems.config import ReasonerConfig
from odeformer.tasks.problems.exporting import round_signature
from odeformer.tasks.problems.neighbourhood import Neighbourhood
from odeformer.tasks.problems.notation.graphs import GraphNotation
from odeformer.tasks.problems.notation.layouts import LAYOUTS, Cells
from odeformer.tasks.problems.notation.sudoku import SudokuNotation
from odeformer.tasks.problems.notation.symbols import MOST_ATTENDED, Notation
from odeformer.tasks.problems.search import Passes, Search, Thought
from odeformer.tasks.problems.verdicts import judged
from odeformer.transformer.config import NEAR_BLOCKS, square
from odeformer.transformer.loop import check_halting, one_round
from odeformer.transformer.modes import without_dropout
from odeformer.transformer.neighbours import check_edges, lattice

_TRIES_PER_SAMPLE = 4
_POSSIBLE = 0.99  # what the confidence of a cell's candidates starts from
_NOTATIONS = {"symbols": Notation, "sudoku": SudokuNotation, "graph": GraphNotation}


class Reasoner(Model):
    """Maps ids (batch, cells) or (batch, rows, columns) to logits for each cell. -1 is padding.

    With several `tracks`, those are a last axis of the ids.

    Attributes:
        notation: How texts become ids, and logits texts.
    """

    task = "Reasoning"
    config_class = ReasonerConfig
    notation: Notation | None

    def __init__(self, **settings: Any) -> None:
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
        self.head = nn.Linear(dim, config.num_classes)
        self.feedback = nn.Linear(config.num_classes, dim, bias=False)
        self.halting = Halting(dim)

    @property
    def layout(self) -> type[Cells]:
        return LAYOUTS[self.config.layout]

    @property
    def state_width(self) -> int:
        """Where answers are searched, a cell's state is a 1 for each symbol that is ruled out."""
        searched = self.config.answers == "searched"
        return self.config.num_classes if searched else self.encoder.config.dim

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
        logits, state, log_sure = self.round(ids, state, edges, fixed)
        return logits, state, (self.config.caution * log_sure).exp()

    def round(
        self,
        ids: Tensor,
        state: Tensor | None,
        edges: Tensor | None = None,
        fixed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As the call, with the logarithm of the probability as training sees it."""
        inputs, keywords = self._enter(ids, edges)
        real = self.real_cells(ids)
        shape = (*real.shape, self.state_width)
        if state is not None and state.shape != shape:
            raise UsageError(f"state must have the shape {shape}, not {tuple(state.shape)}.")
        state = (inputs.new_zeros(shape) if state is None else state).flatten(1, -2)
        if self.config.answers == "many":
            fixed = (real.long() * 0 - 1 if fixed is None else fixed).flatten(1)
        elif fixed is not None:
            raise UsageError("fixed is for a model with answers='many'.")
        if self.config.answers == "searched":
            out = state > 0
            deduced = self.deduce(inputs, out, keywords)
            logits, log_right = self.read_among(deduced, real.flatten(1), out)
            state = candidates.narrowed(logits).to(state.dtype)
        else:
            state = self.advance(inputs, state, self.so_far(state, fixed), keywords)
            logits, log_right = self.read(state, real.flatten(1), fixed)
        return logits.unflatten(1, real.shape[1:]), state.reshape(shape), self.log_sure(log_right)

    @torch.no_grad()
    def think(
        self,
        ids: Tensor,
        rounds: int | None = None,
        confidence: float | None = None,
        watch: Callable[[Tensor, Tensor], None] | None = None,
        *,
        edges: Tensor | None = None,
        solver: Solver | None = None,
        passes: Passes | None = None,
        seed: int = 0,
    ) -> Thought:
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
        real = self.real_cells(ids)

        def run(search: Search, rows: Any) -> Thought:
            inputs, keywords = self._enter(ids[rows], None if edges is None else edges[rows])
            keywords |= {} if solver is None else {"solver": solver}
            return search.run(inputs, real[rows].flatten(1), real.shape[1:], **keywords)

        config, bar = self._with(rounds, confidence), self.bar(confidence)
        kind = Backtracking if config.answers == "searched" else Search
        search = partial(kind, self, config, bar, seed=seed, passes=passes, watch=watch)
        with without_dropout(self.modules()):
            logits, counts, sure = judged(search, run, config, real.flatten(1), passes is not None)
        return Thought(logits.unflatten(1, real.shape[1:]), counts, sure)

    def preprocess(self, inputs: Sequence[Any], places: Sequence[str] | None = None) -> Any:
        """Texts as a batch of ids, read as they were in training. Graphs give (ids, edges)."""
        notation, device = self._notation(), self.head.weight.device
        ids, edges = as_batch(encoded(as_texts(inputs, notation), notation, places))
        return ids.to(device) if edges is None else (ids.to(device), edges.to(device))

    def answers(
        self,
        inputs: Sequence[Any],
        rounds: int | None = None,
        confidence: float | None = None,
        places: Sequence[str] | None = None,
        *,
        check: Check | None = None,
        solver: Solver | None = None,
        seed: int = 0,
    ) -> list[Answer]:
        """For each input its `input`, `output`, `rounds`, `confidence`, and whether it is `unsure`.

        An input is a text, or a graph's dict. `places` name the inputs in messages.
        `check(problem, output)` says whether an answer is right; one that fails tries again. With
        halting off, the model's own bar judges them.
        """
        notation, device, found = self._notation(), self.head.weight.device, {}
        texts = as_texts(inputs, notation)
        problems, bar = encoded(texts, notation, places), self.bar(confidence)
        for rows in like_sized(problems):
            reader = Reader(notation, [texts[n] for n in rows], check)
            ids, edges = as_batch([problems[n] for n in rows])
            ids, passes = ids.to(device), reader.passes if check else None
            logits, counts, sure = self.think(
                ids, rounds, confidence, edges=edges, solver=solver, passes=passes, seed=seed
            )
            cells = self.answer_cells(logits, ids)
            for row, n in enumerate(rows):
                given, output = notation.problem(texts[n]), reader.output(row, cells[row])
                chance = float(sure[row])
                found[n] = Answer(given, output, int(counts[row]), chance, not sure[row] >= bar)
        return [found[n] for n in range(len(texts))]

    def samples(self, inputs: Sequence[Any], count: int, **settings: Any) -> list[list[Answer]]:
        """For each input up to `count` different sure answers, or else as many guesses.

        `settings` are those of `answers`.
        """
        checks.whole("samples", count)
        texts = as_texts(inputs, self._notation())
        found = [[answer] for answer in self.answers(texts, **settings)]
        settings.pop("places", None)
        for seed in range(1, _TRIES_PER_SAMPLE * (count - 1) + 1):
            short = [n for n, own in enumerate(found) if len(own) < count]
            answers = self.answers([texts[n] for n in short], seed=seed, **settings)
            for n, answer in zip(short, answers, strict=True):
                if found[n][0].unsure and not answer.unsure:
                    found[n] = [answer]
                is_new = all(one.output != answer.output for one in found[n])
                if is_new and answer.unsure == found[n][0].unsure:
                    found[n].append(answer)
        return found

    def predict(
        self,
        inputs: Sequence[Any],
        rounds: int | None = None,
        confidence: float | None = None,
        *,
        check: Check | None = None,
        solver: Solver | None = None,
    ) -> list[Any]:
        """Each input's output, written as the targets were. It warns if it is unsure of any."""
        answers = self.answers(inputs, rounds, confidence, check=check, solver=solver)
        if unsure := [n for n, answer in enumerate(answers) if answer.unsure]:
            warnings.warn(
                f"The model is unsure of {len(unsure)} of {len(answers)} outputs, such as the one "
                f"at index {unsure[0]}. model.answers marks each.",
                stacklevel=2,
            )
        return [answer.output for answer in answers]

    def real_cells(self, ids: Tensor) -> Tensor:
        """False for padding, in the shape of the cells."""
        _check_ids(ids, self.config)
        return (ids if self.config.tracks == 1 else ids[..., 0]) >= 0

    def answer_cells(self, logits: Tensor, ids: Tensor) -> Tensor:
        """What the logits say, in the form of the targets."""
        real = self.real_cells(ids)
        return self.layout.answer(logits.flatten(1, -2), real.flatten(1)).view_as(real)

    def bar(self, confidence: float | None = None) -> float:
        """What counts as sure, even with halting off."""
        bars = self._with(None, confidence), self.config, ReasonerConfig
        return next(config.confidence for config in bars if config.confidence < 1)

    def so_far(self, state: Tensor, fixed: Tensor | None, boldness: Tensor | float = 1) -> Tensor:
        """The answer that a round starts from: the fixed cells, or else the last probabilities."""
        if fixed is None:
            return (boldness * self.head(state)).softmax(-1)
        classes = torch.arange(self.config.num_classes, device=fixed.device)
        return (fixed[..., None] == classes).to(state.dtype)

    def advance(
        self,
        inputs: Tensor,
        state: Tensor,
        so_far: Tensor,
        keywords: dict[str, Any],
        moving: Tensor | None = None,
    ) -> Tensor:
        """A round of a `Loop`, whose inputs also hold the answer so far.

        Under `near`, a cell keeps its state if none that is `moving` is close enough to reach it.
        """
        inputs = inputs + 3 * self.feedback(so_far)
        if self.config.reach != "near":
            return one_round(self.encoder, self.norm, inputs, state, keywords)
        real, layers = keywords["attention_mask"], self.encoder.config
        traced = torch.compiler.is_compiling() or inputs.is_meta
        if traced or (real if moving is None else moving).all():
            new = one_round(self.encoder, self.norm, inputs, state, keywords)
            return torch.where(real[..., None], new, state) if traced else new
        edges = keywords.get("edges")
        if edges is None:
            rows, columns = keywords.get("grid", (1, real.shape[1]))
            edges = lattice(rows, columns, "grid" in keywords, real.device)
        near = Neighbourhood(edges, real, layers.kinds_of_edge)
        solver, changing, needed = as_solver(keywords.get("solver", self.solver)), real, real
        if moving is not None and solver.method == "euler":
            hops = step_count(solver, layers.depth) + 2 * layers.sandwich
            changing = near.around(moving, hops)
            needed = near.around(changing, hops)
        among = {"edges": near.edges_among(needed), "solver": solver}
        new = one_round(self.encoder, self.norm, inputs[needed][None], state[needed][None], among)
        return state.index_put((changing,), new[0, changing[needed]].to(state.dtype))

    def read(self, state: Tensor, real: Tensor, fixed: Tensor | None) -> tuple[Tensor, Tensor]:
        """The logits, and for each cell of the answer the log of its chance to be right."""
        logits = self.head(state)
        chances = logits.float().softmax(-1)
        if fixed is None:
            return logits, torch.where(real, self.halting(state, chances.amax(-1)), 0)
        own = chances.gather(-1, fixed.clamp(min=0)[..., None])[..., 0]
        return logits, torch.where(fixed >= 0, self.halting(state, own), 0)

    def deduce(self, inputs: Tensor, out: Tensor, keywords: dict[str, Any]) -> Tensor:
        """A round that starts from nothing but the symbols that are ruled out."""
        left = candidates.as_feedback(out, inputs.dtype)
        return self.advance(inputs, torch.zeros_like(inputs), left, keywords)

    def read_among(self, state: Tensor, real: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        """As `read`, but the chance is that a cell's right symbol is still a candidate."""
        prior = torch.full_like(real, _POSSIBLE, dtype=torch.float32)
        log_right = torch.where(real, self.halting(state, prior), 0)
        return candidates.among(self.head(state), out), log_right

    def log_sure(self, log_right: Tensor) -> Tensor:
        """A product over all cells would never be high on a large input.

        With many answers, any cell might have had another symbol, so only the least sure counts.
        """
        if (doubts := 1 if self.config.answers == "many" else self.config.doubts) is None:
            return log_right.sum(1)
        return F.pad(log_right, (0, doubts)).topk(doubts, largest=False).values.sum(1)

    def export_signature(self) -> Signature:
        return round_signature(self)

    def description(self) -> dict[str, Any]:
        stored = None
        if (notation := self.notation) is not None:
            kinds = {kind: name for name, kind in _NOTATIONS.items()}
            stored = {"kind": kinds[type(notation)], **asdict(notation)}
        return super().description() | {"notation": stored}

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        model = super().from_description(described)
        if stored := dict(described.get("notation") or {}):
            checks.one_of("notation", stored.get("kind"), _NOTATIONS)
            stored["layout"] = model.layout(**stored["layout"])
            model.notation = _NOTATIONS[stored.pop("kind")](**stored)
        return model

    def _with(self, rounds: int | None, confidence: float | None) -> Any:
        """The config, with those of the two that are given."""
        if rounds is not None:
            checks.whole("rounds", rounds)
        given = {"test_rounds": rounds, "confidence": confidence}
        return replace(self.config, **{k: v for k, v in given.items() if v is not None})

    def _enter(self, ids: Tensor, edges: Tensor | None) -> tuple[Tensor, dict[str, Any]]:
        """The inputs of each round, and the transformer's keywords."""
        config, real = self.config, self.real_cells(ids)
        eager = not torch.compiler.is_compiling() and not ids.is_meta
        keywords: dict[str, Any] = {"grid": tuple(real.shape[1:])} if config.grid else {}
        real = real.flatten(1)
        if eager and config.reach == "all" and real.shape[1] > MOST_ATTENDED:
            raise UsageError(
                f"An input has {real.shape[1]:,} cells. With reach=all each looks at every other, "
                f"so the most is {MOST_ATTENDED:,}. Train with --model.reach near."
            )
        if not eager or config.reach == "near" or not real.all():
            keywords["attention_mask"] = real
        if config.graph:
            check_edges(edges, real.shape[0], real.shape[1], self.encoder.config.kinds_of_edge)
            keywords["edges"] = edges.to(ids.device).expand(ids.shape[0], -1, -1)  # type: ignore[union-attr]
        elif edges is not None:
            raise UsageError("edges are for a model that was built with graph=True.")
        if config.box is not None:
            bias = group_bias(config.grid, config.box, self.encoder.config.heads, ids.device)
            keywords["attention_bias"] = bias
        return self.embedding(ids.clamp(min=0)).flatten(1, -2), keywords

    def _notation(self) -> Notation:
        if self.notation is None:
            raise UsageError("This model was trained on ids and knows no symbols. Give it ids.")
        return self.notation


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
    if torch.compiler.is_compiling() or ids.is_meta or not ids.numel():
        return
    if (highest := int(ids.max())) >= config.vocab_size:
        raise UsageError(f"With vocab_size={config.vocab_size}, an id cannot be {highest}.")
