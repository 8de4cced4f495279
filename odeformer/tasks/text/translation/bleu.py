"""BLEU over a data set, with the division into words that suits its language."""

import re
from collections.abc import Iterable

import torch
from sacrebleu.metrics import BLEU
from torchmetrics import Metric

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
_KANA = re.compile("[\u3040-\u30ff]")
_UNSPACED = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]")  # Thai, Khmer and their kin


class Bleu(Metric):
    """sacrebleu's. Without all the `references`, the first batch tells their script."""

    counts: torch.Tensor  # of n-grams that match, of n-grams, and of both sides' words

    def __init__(self, references: list[str] | None = None) -> None:
        super().__init__()
        self.references = references
        self.scorer: BLEU | None = None
        self.add_state("counts", torch.zeros(10, dtype=torch.long), "sum")

    def update(self, found: list[str], wanted: list[str]) -> None:
        if self.scorer is None:
            self.scorer = BLEU(force=True, tokenize=tokenizer_for(self.references or wanted))
        score = self.scorer.corpus_score(found, [wanted])
        counts = [*score.counts, *score.totals, score.sys_len, score.ref_len]
        self.counts += self.counts.new_tensor(counts)

    def compute(self) -> float:
        *ngrams, found_length, wanted_length = self.counts.tolist()
        return BLEU.compute_bleu(ngrams[:4], ngrams[4:], found_length, wanted_length, "exp").score


def tokenizer_for(references: Iterable[str]) -> str:
    """sacrebleu's name for it. The script tells, since files are often called src and tgt."""
    text = "".join(references)
    han, kana, unspaced = (len(script.findall(text)) for script in (_HAN, _KANA, _UNSPACED))
    if han + kana + unspaced <= 0.2 * len(text):
        return "13a"
    return "zh" if han > 10 * (kana + unspaced) else "char"
