"""How sentence-transformers makes a vector of a text."""

import re
from pathlib import Path
from typing import Any

from odeformer.pretrained.family import Settings
from odeformer.pretrained.options import Options, is_there, read_json, unsupported

_MODULES, _POOLING = "modules.json", "1_Pooling/config.json"
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
_POOLINGS |= {"lasttoken": "last"}
_ENCODER = Options(
    applied="do_lower_case max_seq_length",
    harmless="unpad_inputs",
    only={
        "transformer_task": ("feature-extraction",),
        "modality_config": (
            {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        ),
        "module_output_name": ("token_embeddings",),
    },
)
_ENCODERS = ("bert", "roberta", "distilbert", "xlm-roberta")  # early versions named the file so
_OPTIONS = {
    **{f"sentence_{name}_config.json": _ENCODER for name in _ENCODERS},
    _POOLING: Options("include_prompt pooling_mode*", "*embedding_dimension"),
    "2_Normalize/config.json": Options(
        only=dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
    ),
    "config_sentence_transformers.json": Options(
        applied="default_prompt_name prompts",
        harmless="__version__ requirements similarity_fn_name",
        only={"model_type": ("SentenceTransformer",)},
    ),
}
FILES = (_MODULES, *_OPTIONS)


def read_files(folder: Path) -> dict[str, Any]:
    """By name. There are none, unless it is a sentence model."""
    modules = read_json(folder / _MODULES, list)
    steps = [_own_module(str(module.get("type"))) for module in modules]
    if steps in ([], ["Transformer"]):
        return {}
    if steps not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported(_MODULES, steps, "Only Pooling and Normalize may follow the Transformer.")
    files = {name: read_json(folder / name) for name in _OPTIONS if is_there(folder / name)}
    for name, found in files.items():
        _OPTIONS[name].check(found, name)
    return {_MODULES: modules, **files}


def _own_module(path: str) -> str:
    """The name of a module of the library's. A model's own code keeps its whole path."""
    return path.rpartition(".")[2] if re.search(r"\b(models|modules)\.", path) else path


def options_in(files: dict[str, Any]) -> dict[str, Any]:
    """Those of all the files, with the `prompt` that they choose."""
    options = {k: v for name in _OPTIONS for k, v in files.get(name, {}).items()}
    prompt = (options.get("prompts") or {}).get(options.get("default_prompt_name"), "")
    if prompt and options.get("include_prompt") is False:
        raise unsupported("include_prompt", False, "Its default prompt must be pooled too.")
    return options | {"prompt": prompt}


def pooling_settings(files: dict[str, Any]) -> Settings:
    if not files:
        return {}
    options, start = files.get(_POOLING, {}), "pooling_mode_"
    switched_on = [k.removeprefix(start) for k, on in options.items() if k.startswith(start) and on]
    modes = options.get("pooling_mode") or switched_on
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in _POOLINGS:
        raise unsupported(
            "pooling_mode", mode or None, f"{_POOLING} must say mean, cls or lasttoken."
        )
    return {"pooling": _POOLINGS[mode], "unit_vectors": len(files[_MODULES]) == 3}
