"""A pretrained model's tokenizer, and how sentence-transformers makes a vector of a text."""

import warnings
from pathlib import Path
from typing import Any

import tokenizers

from odeformer.errors import UsageError
from odeformer.inputs.conventions import Conventions
from odeformer.inputs.tokenizer import Tokenizer
from odeformer.pretrained import generation
from odeformer.pretrained.family import Settings, unsupported
from odeformer.pretrained.options import read_json

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")
_MODULES, _POOLING = "modules.json", "1_Pooling/config.json"
SENTENCE_FILES = (_MODULES, _POOLING, "sentence_bert_config.json")
FILES = (
    *_VOCABULARIES,
    *SENTENCE_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", generation.FILE),
)
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
_POOLINGS |= {"lasttoken": "last"}
PROBE = "A naïve test, of 2 lines.\n The end"


def read_tokenizer(folder: Path, options: dict[str, Any]) -> tuple[Tokenizer | None, Settings]:
    """With what transformers needs to use it again. `options` are those of generation."""
    from transformers import AutoTokenizer

    sampling, stops = generation.sampling(options), generation.stop_ids(options)
    if not any((folder / name).exists() for name in _VOCABULARIES):
        warnings.warn(
            f"{folder} has no tokenizer, so the model takes only ids, and generates with no stop "
            "token or other setting of its own.",
            stacklevel=4,
        )
        return None, {}
    try:
        theirs: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        inner = tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str())
        probe = f"{PROBE} {theirs.decode(range(min(len(theirs), 300)), skip_special_tokens=True)}"
        wanted = theirs(probe, verbose=False)
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(
            f"The tokenizer in {folder} is damaged or unsupported ({error})."
        ) from None
    own = [n for n, text in enumerate(wanted.sequence_ids()) if text is not None] or [0]
    template = theirs.chat_template
    conventions = Conventions(
        before=wanted["input_ids"][: own[0]],
        after=wanted["input_ids"][own[-1] + 1 :],
        start_id=options.get("bos_token_id"),
        tokens={k: v for k, v in theirs.special_tokens_map.items() if isinstance(v, str)},
        chat_template=template.get("default") if isinstance(template, dict) else template,
        sampling=sampling,
    )
    ours = Tokenizer(inner, stops, conventions)
    if theirs.split_special_tokens:
        raise unsupported("split_special_tokens", True, "Its tokenizer must read special tokens.")
    if ours.framed(ours.encode(probe)) != wanted["input_ids"]:
        raise UsageError(
            f"The {type(theirs).__name__} in {folder} does more to a text than its tokenizer.json "
            "says, which is not supported."
        )
    kept = ("clean_up_tokenization_spaces", "model_input_names", "padding_side")
    return ours, {name: getattr(theirs, name) for name in kept}


def sentence_files(folder: Path) -> dict[str, Any]:
    return {
        name: read_json(folder / name, list if name == _MODULES else dict)
        for name in SENTENCE_FILES
        if (folder / name).exists()
    }


def sentence_settings(files: dict[str, Any]) -> Settings:
    steps = [str(module.get("type")).rpartition(".")[2] for module in files.get(_MODULES, ())]
    if not steps:
        return {}
    if steps not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported(_MODULES, steps, "Only Pooling and Normalize may follow the Transformer.")
    pooling = files.get(_POOLING, {})
    modes = [k[13:] for k, on in pooling.items() if k.startswith("pooling_mode_") and on]
    mode = str(pooling.get("pooling_mode") or "+".join(modes) or None)
    if mode not in _POOLINGS:
        raise unsupported("pooling_mode", mode, f"{_POOLING} must say mean, cls or lasttoken.")
    if files.get(SENTENCE_FILES[2], {}).get("do_lower_case"):
        raise unsupported("do_lower_case", True, f"Switch it off in a copy's {SENTENCE_FILES[2]}.")
    return {"pooling": _POOLINGS[mode], "unit_vectors": "Normalize" in steps}
