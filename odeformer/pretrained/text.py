"""A pretrained model's tokenizer."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers

from odeformer.errors import UsageError
from odeformer.pretrained.options import Options, blaming
from odeformer.tasks.text.tokens.conventions import Conventions
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "*.bpe.model")
FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
# transformers builds a tokenizer of the tokenizers library from all of those files, and we take
# that. These are the options that it keeps outside.
OPTIONS = Options(
    applied="chat_template model_max_length truncation_side",
    harmless="clean_up_tokenization_spaces model_input_names padding_side",  # kept for the way back
    only={"sanitize_control_tokens": (False,), "split_special_tokens": (False,)},
)
PROBE = "A naïve test, of 2 lines.\n The end"


def has_tokenizer(folder: Path) -> bool:
    return any(file.match(name) for file in folder.iterdir() for name in _VOCABULARIES)


def open_tokenizer(folder: Path) -> Any:
    """As transformers has it."""
    from transformers import AutoTokenizer

    with blaming(f"The tokenizer in {folder} is damaged or unsupported"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def converted(theirs: Any, longest: int, sentences: dict[str, Any], **more: Any) -> Tokenizer:
    """`longest` is what the model can read, `sentences` its options of sentence-transformers."""
    OPTIONS.check({name: getattr(theirs, name, False) for name in OPTIONS.only}, "the tokenizer")
    with blaming(f"A {type(theirs).__name__} is not supported"):
        inner = tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str())
        probe = f"{PROBE} {theirs.decode(range(min(len(theirs), 300)), skip_special_tokens=True)}"
        wanted = theirs(probe, verbose=False)
    of_text = [n for n, text in enumerate(wanted.sequence_ids()) if text is not None] or [0]
    template = theirs.chat_template
    conventions = Conventions(
        before=wanted.input_ids[: of_text[0]],
        after=wanted.input_ids[of_text[-1] + 1 :],
        prompt=sentences["prompt"],
        longest=min(longest, sentences.get("max_seq_length") or int(theirs.model_max_length)),
        truncation_side=theirs.truncation_side,
        tokens={k: v for k, v in theirs.special_tokens_map.items() if isinstance(v, str)},
        chat_template=template.get("default") if isinstance(template, dict) else template,
        **more,
    )
    ours = Tokenizer(inner, conventions)
    if ours.framed(ours.encode(probe)) != wanted.input_ids:
        raise UsageError(
            f"The model's {type(theirs).__name__} does more to a text than its tokenizer.json "
            "says, which is not supported."
        )
    if sentences.get("do_lower_case"):
        steps = [normalizers.Lowercase(), inner.normalizer]
        inner.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return ours
