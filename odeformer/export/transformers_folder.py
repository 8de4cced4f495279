"""Writing a converted model as transformers stores it, and running it there."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.export.tracing import Inputs
from odeformer.files import write_text
from odeformer.inputs.conventions import Conventions
from odeformer.inputs.preprocessing import Preprocessing
from odeformer.models import saving
from odeformer.models.base import Model
from odeformer.models.language import LanguageModel
from odeformer.pretrained import generation, pictures, text, weights
from odeformer.pretrained.options import Original, require_transformers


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
    theirs = weights.as_theirs(ours, model, target)
    target.config.save_pretrained(folder)
    safetensors.torch.save_file(theirs, folder / weights.WHOLE, {"format": "pt"})
    (folder / weights.WHOLE).chmod((folder / saving.CONFIG).stat().st_mode)
    if model.preprocessing is not None:
        _write_json(folder / pictures.FILES[0], _processor(model.preprocessing))
    if model.tokenizer is not None:
        _write_text_files(model, target, folder)
    return _opened(target, folder)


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
        "image_mean": list(ours.mean),
        "image_std": list(ours.std),
    }


def _write_text_files(model: Model, target: Original, folder: Path) -> None:
    tokenizer, origin = model.tokenizer, model.origin or {}
    own = tokenizer.conventions
    if own is None:  # GPT-2's, from format 2
        added = json.loads(tokenizer.to_json())["added_tokens"]
        ends = [token["content"] for token in added if token["id"] == tokenizer.end_id]
        tokens = {role: end for role in ("bos_token", "eos_token") for end in ends}
        own = Conventions(start_id=tokenizer.end_id, tokens=tokens)
    write_text(folder / saving.TOKENIZER, tokenizer.to_json())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **origin.get("tokenizer", {})}
    settings |= {"model_max_length": model.longest, **own.tokens}
    _write_json(folder / "tokenizer_config.json", settings)
    if own.chat_template:
        write_text(folder / "chat_template.jinja", own.chat_template)
    if isinstance(model, LanguageModel):
        ids = {"bos_token_id": own.start_id, "eos_token_id": tokenizer.stop_ids or None}
        ids["pad_token_id"] = target.config.pad_token_id
        _write_json(folder / generation.FILE, ids | generation.as_options(own.sampling))
    for name in () if target.head.classifies else text.SENTENCE_FILES:
        if name in origin.get("sentences", {}):
            _write_json(folder / name, origin["sentences"][name])
    read, _ = text.read_tokenizer(folder, {})
    if read is None or read.framed(read.encode(text.PROBE)) != tokenizer.framed(
        tokenizer.encode(text.PROBE)
    ):
        raise UsageError("transformers reads texts otherwise than this model's tokenizer does.")


def _opened(target: Original, folder: Path) -> Callable[[Inputs], Tensor]:
    kind = getattr(require_transformers(), target.architecture)
    theirs, report = kind.from_pretrained(folder, output_loading_info=True)
    if lacking := sorted(report["missing_keys"]):
        warnings.warn(
            f"The model has no {', '.join(lacking)}, which transformers will draw at random.",
            stacklevel=4,
        )
    names = {"ids": "input_ids", "images": "pixel_values"}
    theirs.requires_grad_(False)
    return lambda inputs: theirs(**{names.get(k, k): value for k, value in inputs.items()})[0]
