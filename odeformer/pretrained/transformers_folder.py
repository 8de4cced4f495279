"""Writing a converted model as transformers stores it, and running it there."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from odeformer.errors import UsageError
from odeformer.export.tracing import Inputs
from odeformer.files.preprocessing import Preprocessing
from odeformer.files.safe import write_text
from odeformer.pretrained import generation, pictures, text, weights
from odeformer.pretrained.original import Original
from odeformer.tasks.common.model import Model
from odeformer.tasks.text.language.model import LanguageModel
from odeformer.transformer import saving

_ARGUMENTS = {"ids": "input_ids", "attention_mask": "attention_mask", "images": "pixel_values"}


def write(model: Model, target: Original, folder: Path) -> Callable[[Inputs], Tensor]:
    """Returns a function that runs the folder's model in transformers."""
    ours = saving.stored_weights(model)
    if model.settings.get("labels") == "numbers":  # there, the head gives the labels' own unit
        mean, scale = model.config.label_mean, model.config.label_scale
        if mean and "head.bias" not in ours:
            raise UsageError(f"A {target.architecture} has no bias to hold label_mean={mean:g}.")
        ours["head.weight"] = scale * ours["head.weight"]
        if "head.bias" in ours:
            ours["head.bias"] = mean + scale * ours["head.bias"]
    weights.write(ours, target, folder)
    if model.preprocessing and model.preprocessing.mean:
        _write_json(folder / pictures.FILES[0], _processor(model.preprocessing))
    if model.tokenizer is not None:
        _write_text_files(model, target, folder)
    if isinstance(model, LanguageModel) and model.conventions:
        options = generation.as_options(model.conventions)
        _write_json(
            folder / generation.FILE, options | {"pad_token_id": target.config.pad_token_id}
        )
    opened = target.model_class.from_pretrained(folder)
    return lambda inputs: opened(**{_ARGUMENTS[name]: value for name, value in inputs.items()})[0]


def _write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def _processor(ours: Preprocessing) -> dict[str, Any]:
    def sides(size: Any) -> dict[str, int]:
        if isinstance(size, int):
            return {"shortest_edge": size}
        return {"height": size[0], "width": size[1]}

    crop = {"do_center_crop": True, "crop_size": sides(ours.size)} if ours.uncropped else {}
    return {
        "image_processor_type": "BitImageProcessor" if crop else "ViTImageProcessor",
        "size": sides(ours.uncropped or ours.size),
        **crop,
        "resample": {name: n for n, name in pictures.RESAMPLING.items()}[ours.resample],
        "image_mean": ours.mean,
        "image_std": ours.std,
    }


def _write_text_files(model: Model, target: Original, folder: Path) -> None:
    tokenizer, origin = model.tokenizer, model.origin or {}
    conventions = tokenizer.conventions
    if conventions.prompt and target.head.classifies:
        raise UsageError(
            f"This model reads the default prompt {conventions.prompt!r} before each text, which "
            f"a {target.architecture} has no place for. Export it to ONNX."
        )
    write_text(folder / saving.TOKENIZER, tokenizer.to_json())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.longest,
        "truncation_side": conventions.truncation_side,
        **origin.get("tokenizer", {}),
        **conventions.tokens,
    }
    _write_json(folder / "tokenizer_config.json", settings)
    if conventions.chat_template:
        write_text(folder / "chat_template.jinja", conventions.chat_template)
    if not target.head.classifies:
        for name, content in origin.get("sentences", {}).items():
            _write_json(folder / name, content)
    wanted = tokenizer.framed(tokenizer.encode(text.PROBE))
    if text.open_tokenizer(folder)(text.PROBE, verbose=False).input_ids != wanted:
        raise UsageError("transformers reads texts otherwise than this model's tokenizer does.")
