"""A language model that continues a text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.integrate.solution import Stats
from odeformer.integrate.solver import Solver
from odeformer.tasks.text.config import LanguageConfig
from odeformer.tasks.text.decoding import Decoder, evaluating
from odeformer.tasks.text.language.generation import Generation, Prompt, sampling_for
from odeformer.tasks.text.looping import Rounds
from odeformer.tasks.text.model import TokenModel
from odeformer.transformer.call import Call
from odeformer.transformer.parts import Parts


class LanguageModel(TokenModel):
    """Predicts each token's successor. With `rounds` in its config, it is looped."""

    task, pipeline = "LanguageModeling", "text-generation"
    config_class = LanguageConfig
    fixed: ClassVar[Mapping[str, Any]] = {
        "causal": True,
        "cross_attention": False,
        "condition_dim": None,
    }

    _solves: Sequence[Stats] = ()  # of a looped model's latest call

    @property
    def stats(self) -> Stats:
        """The evaluations of the latest call, over all its rounds: for a token, if they settle."""
        solves = self._solves or [self.encoder.stats]
        return Stats(sum(s.nfe for s in solves), sum(s.nfe_backward for s in solves))

    def forward(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        rounds: int | None = None,
        settle: float = 0.0,
    ) -> Tensor:
        """Logits (batch, tokens, vocabulary) for token ids (batch, tokens)."""
        if settle and self.training and torch.is_grad_enabled():
            raise UsageError(
                "Tokens that settle pass one by one through a cache, which gives the weights no "
                "gradient. Leave settle out to train, or call eval()."
            )
        states, _ = self.read(ids, attention_mask, self._parallel(rounds, settle))
        return self.head(states, self.embedding)

    def encode(
        self, ids: Tensor, attention_mask: Tensor | None = None, *, solver: Solver | None = None
    ) -> Tensor:
        return self.read(ids, attention_mask, self._parallel(None, 0.0), solver)[0]

    def _parallel(self, rounds: int | None, settle: float) -> Rounds | None:
        """A call settles only if it is asked to, whatever the config says of generation."""
        return self.rounds_for(rounds, settle if self.config.rounds else settle or None)

    def rounds_for(self, rounds: int | None = None, settle: float | None = None) -> Rounds | None:
        """The model's own, but for what is given. None if it is not looped."""
        config = self.config
        if config.rounds is None:
            if rounds is not None or settle is not None:
                raise UsageError(
                    "This model has no rounds, so it takes neither rounds nor settle. Train one "
                    "that has, with --model.rounds 6."
                )
            return None
        settle = config.settle if settle is None else settle
        most = (config.test_rounds or config.rounds) if rounds is None else rounds
        return Rounds(most, settle, config.graded_rounds if self.training else None)

    def read(
        self,
        ids: Tensor,
        attention_mask: Tensor | None,
        rounds: Rounds | None,
        solver: Solver | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The tokens' final states and their counts of rounds.

        Where tokens may settle, they pass one by one, as they do in generation.
        """
        counts = torch.ones_like(ids)
        if rounds is None:
            return super().encode(ids, attention_mask, solver=solver), counts
        decoder = Decoder(
            self.encoder,
            self.embedding,
            cache=True,
            window=self.window,
            most=ids.shape[1],
            solver=solver,
            rounds=rounds,
        )
        if rounds.settle and decoder.caches:
            states, counts = self._one_by_one(decoder, ids, attention_mask)
            self._solves = [Stats(round(float(counts.float().mean()) * self.encoder.stats.nfe))]
            return self.norm(states), counts

        def loop(x: Tensor, visible: Tensor | None) -> Tensor:
            nonlocal counts
            parts = Parts(
                self.encoder, x, Call(self.encoder.config, visible, None, None, {}), solver
            )
            solves: list[Stats] = []
            x, counts = rounds.run(parts, x, None, solves)
            self._solves = solves
            return x

        return self.norm(self._states(loop, ids, attention_mask)), counts

    def _one_by_one(
        self, decoder: Decoder, ids: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        self.embedding(ids, mask)  # which checks them
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        # With its padding moved to the end, a row's real tokens never meet it.
        order = real.argsort(dim=1, descending=True, stable=True)
        packed, states, counts = (ids * real).gather(1, order), [], []
        with evaluating(self):
            for n in range(max(1, int(real.sum(1).max()))):
                states.append(decoder.last(packed[:, : n + 1]))
                assert decoder.rounds_taken is not None
                counts.append(decoder.rounds_taken)
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        places = (real.cumsum(1) - 1).clamp(min=0)
        return torch.stack(states, 1)[rows, places], torch.stack(counts, 1)[rows, places]

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt] | Tensor = "",
        max_new_tokens: int = 200,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        cache: bool = True,
        chat: bool = False,
        solver: Solver | None = None,
        rounds: int | None = None,
        settle: float | None = None,
        with_rounds: bool = False,
    ) -> Any:
        """The prompt with its continuation, in the form that the prompt has.

        A converted model brings its own defaults for the draws.

        Args:
            prompt: A text, a list of texts, or ids (batch, tokens) in which -1 is padding. An
                empty text starts a new line.
            max_new_tokens: How many tokens to add. A converted model may end its text sooner.
            temperature: Divides the logits. 0 takes the likeliest token. By default 1, or
                in a chat 0.
            top_k: Draw from this many of the likeliest tokens.
            top_p: Draw from the likeliest tokens that hold this share of the probability.
            seed: Gives the same text each time, and leaves torch's random state alone.
            cache: Whether to keep keys and values, where the solver has a fixed grid.
            chat: Give only the model's reply, through its chat template. The prompt is then the
                user's message, or a list of dicts with a `role` and a `content`.
            solver: For this call alone, so that threads with different ones may share the model.
            rounds: For a looped model, the most that a token gets.
            settle: A token leaves its rounds once one moves it by less; 0 for never.
            with_rounds: Give in place of a text its new tokens, each with its `text` and its
                `rounds`; and beside ids, the new ones' rounds.
        """
        sampling = sampling_for(self, chat, temperature=temperature, top_k=top_k, top_p=top_p)
        loop = self.rounds_for(rounds, settle)
        generation = Generation(self, max_new_tokens, sampling, seed, chat, solver, loop, cache)
        if isinstance(prompt, Tensor) and not chat:
            self.embedding.check_shapes(prompt)
            rows = [row[row >= 0].tolist() for row in prompt]
            new = list(generation.tokens(rows))
            ids, counts = prompt.new_tensor(new).view(-1, 2, len(rows)).permute(1, 2, 0)
            ids = torch.cat([prompt, ids], 1)
            return (ids, counts) if with_rounds else ids
        prompts: list[Any] = [prompt] if isinstance(prompt, str) else list(prompt)
        single = isinstance(prompt, str) or any(isinstance(each, Mapping) for each in prompts)
        prompts = [prompt] if single else prompts
        pieces = list(generation.pieces(prompts))
        results: list[Any] = [[step[n] for step in pieces] for n in range(len(prompts))]
        if not with_rounds:
            starts = [""] * len(prompts) if chat else prompts
            pairs = zip(starts, results, strict=True)
            results = [start + "".join(piece.text for piece in row) for start, row in pairs]
        return results[0] if single else results

    def stream(
        self,
        prompt: Prompt = "",
        max_new_tokens: int = 200,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool = False,
        solver: Solver | None = None,
        rounds: int | None = None,
        settle: float | None = None,
        with_rounds: bool = False,
    ) -> Iterator[Any]:
        """As `generate` for one text, but yields the continuation piece by piece."""
        sampling = sampling_for(self, chat, temperature=temperature, top_k=top_k, top_p=top_p)
        loop = self.rounds_for(rounds, settle)
        generation = Generation(self, max_new_tokens, sampling, seed, chat, solver, loop)
        return (piece if with_rounds else piece.text for (piece,) in generation.pieces([prompt]))
