"""Choosing how BLEU divides a language into words."""

import re
from collections.abc import Iterable

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
_KANA = re.compile("[\u3040-\u30ff]")
_UNSPACED = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]")  # Thai, Khmer and their kin


def tokenizer_for(references: Iterable[str]) -> str:
    """sacrebleu's name for it. The script tells, since files are often called src and tgt."""
    text = "".join(references)
    han, kana, unspaced = (len(script.findall(text)) for script in (_HAN, _KANA, _UNSPACED))
    if han + kana + unspaced <= 0.2 * len(text):
        return "13a"
    return "zh" if han > 10 * (kana + unspaced) else "char"
