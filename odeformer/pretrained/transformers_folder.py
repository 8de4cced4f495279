"""Writing a converted model as transformers stores it, and running it there."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.export.checked import compare, samples_for, scratch_folder
from odeformer.export.signature import Inputs
from odeformer.files.preprocessing import Preprocessing
from odeformer.files.safe import write_text
from odeformer.pretrained import generation, pictures, text, weights
from odeformer.pretrained.original import Original
from odeformer.pretrained.way_back import original_of
from odeformer.tasks.common.model import Model
from odeformer.tasks.text.language.model import LanguageModel
from odeformer.transformer import saving
from odeformer.transformer.modes import without_dropout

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


def give_back(model: Model, folder: Path) -> dict[str, float]:
    """As `export`, into a folder that transformers reads."""
    target = original_of(model)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--out must be a new or empty folder, which {folder} is not.")
    with scratch_folder(folder.resolve()) as scratch, without_dropout(model.modules()):
        run = write(model, target, scratch)
        cases = [_for_transformers(inputs, target.config) for inputs in samples_for(model)]
        metrics = compare(model, run, cases, skip_padding=True)
        folder.mkdir(exist_ok=True)
        for part in list(scratch.iterdir()):
            part.replace(folder / part.name)
    return {"megabytes": sum(file.stat().st_size for file in folder.rglob("*")) / 1e6, **metrics}


def _for_transformers(inputs: Inputs, config: Any) -> Inputs:
    """There, some models know padding by its id and not by the mask."""
    if "ids" not in inputs:
        return inputs
    if (padding := config.pad_token_id) is None or padding < 0:
        return {name: value[:1] for name, value in inputs.items()}
    ids = torch.where(inputs["ids"] == padding, (padding + 1) % config.vocab_size, inputs["ids"])
    return inputs | {"ids": torch.where(inputs["attention_mask"].bool(), ids, padding)}
