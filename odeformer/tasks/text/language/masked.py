"""A language model that fills the gaps in a text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver
from odeformer.tasks.text.config import MaskedConfig
from odeformer.tasks.text.decoding import Sampling, evaluating, seeded
from odeformer.tasks.text.model import TokenModel
from odeformer.tasks.text.tokens.tokenizer import MASK


class MaskedLanguageModel(TokenModel):
    """Predicts hidden tokens from both sides."""

    task, pipeline = "MaskedLanguageModeling", "fill-mask"
    config_class = MaskedConfig

    @property
    def mask_id(self) -> int:
        return self.config.mask_id

    def generate(
        self,
        prompt: str | Sequence[str],
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        solver: Solver | None = None,
    ) -> Any:
        """The prompt, or each of a list, with a token for each `[MASK]`, from left to right."""
        sampling = Sampling(temperature, top_k, top_p)
        generator = seeded(seed, self.embedding.tokens.device)
        texts = []
        for text in [prompt] if isinstance(prompt, str) else prompt:
            ids = self._ids_with_gaps(text)
            for gap in (ids[0] == self.mask_id).nonzero()[:, 0].tolist():
                first = max(0, min(gap - self.context // 2, ids.shape[1] - self.context))
                with evaluating(self):
                    states = self.encode(ids[:, first : first + self.context], solver=solver)
                    token = sampling.draw(self.text_logits(states[:, gap - first]), generator)
                ids[0, gap] = int(token)
            texts.append(self.tokenizer.decode(ids[0].tolist()))
        return texts[0] if isinstance(prompt, str) else texts

    def _ids_with_gaps(self, prompt: str) -> Tensor:
        tokenizer = self.require_tokenizer()
        if self.conventions:
            prompt = prompt.replace(self.conventions.tokens.get("mask_token", MASK), MASK)
        if MASK not in prompt:
            raise UsageError(
                f"A masked language model fills gaps, and the prompt has none. Write {MASK} for "
                "each missing token. To continue a text, train --model LanguageModeling."
            )
        if tokenizer.joins_spaces:
            prompt = prompt.replace(f" {MASK}", MASK)
        parts = prompt.split(MASK)
        tokenizer.require_known(parts, "the prompt")  # or the answer would lack what is unknown
        row = [token for ids in tokenizer.encode_batch(parts) for token in (*ids, self.mask_id)]
        return torch.tensor([tokenizer.framed(row[:-1])], device=self.embedding.tokens.device)
