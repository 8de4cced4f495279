"""Everything that is known of earlier formats. All other code sees only the newest.

Each file names its own format, since a kill can leave files of two formats in one folder. A file
is migrated in memory as it is read, and nothing is written back.
"""

import json
import re
from copy import deepcopy
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError

FORMAT = 6
_KEY = "format_version"
_PREDICT_TOKENS = ("LanguageModeling", "MaskedLanguageModeling", "Translation")
_TASKS = ("ImageClassification", "TextClassification", "Reasoning", *_PREDICT_TOKENS)
_WITHOUT_EFFECT = {"many": ("doubts", "noise", "boldness"), "searched": ("settle",)}

Values = dict[str, Any]


class Step:
    """What one format changed. Each method changes its last argument in place.

    `task` names a built-in task, also for a subclass of one, and is None for any other class.
    """

    def model(self, task: str | None, settings: Values) -> None:
        """A model's settings: in `config.json`, a run's config and a checkpoint."""

    def training(self, task: str | None, settings: Values) -> None:
        """The task's other settings: in a run's config and a checkpoint, after `model`."""

    def data(self, name: str, settings: Values) -> None:
        """The settings of the data class of that name, in a run's config."""

    def description(self, described: Values) -> None:
        """The rest of `config.json`."""

    def weights(self, settings: Values, tensors: Values) -> None:
        """Tensors by name. In a checkpoint the names start with `model.`."""

    def checkpoint(self, checkpoint: Values) -> None:
        """The rest of a checkpoint, such as the optimiser's state, before all else."""


class To3(Step):
    """Formats 1 and 2 had fewer settings, and held examples out by position."""

    def model(self, task: str | None, settings: Values) -> None:
        if task is None or "end_norm" in settings:  # a config does not say which format it has
            return
        _fill(settings, plain=False, end_norm="layer", activation="gelu", zero_init=False)
        _fill(settings, rotary=None, convolution=None)
        if task != "ImageClassification":
            _fill(settings, tied_head=True)
        _fill(settings, **dict.fromkeys(_following_plain(task)))

    def training(self, task: str | None, settings: Values) -> None:
        if task is not None:
            rate = {"TextClassification": 1e-3, "Translation": 3e-3}.get(task, 2e-3)
            _fill(settings, optimizer="adamw", schedule="cosine", lr=rate)

    def description(self, described: Values) -> None:
        described["split"] = "position"


class To5(Step):
    """Format 4 only added a setting of the solver, so this step serves format 3 too."""

    def model(self, task: str | None, settings: Values) -> None:
        if "plain" in settings:
            _spell_out_plain(settings)
        size = settings.get("convolution")
        size = 3 if size == "auto" and not settings.get("box") else size
        if "basis" in settings and type(size) is int:
            settings["convolution"] = [size, size]  # it was a square on sequences too
        if task == "Reasoning":
            _fill(settings, layout="cells", backwards=False, reach="all", answers="one")
            _fill(settings, settle=None, doubts=None, test_rounds=64)
            _fill(settings, time_conditioning=True, zero_init=False)

    def training(self, task: str | None, settings: Values) -> None:
        if task == "Reasoning":
            _fill(settings, hold=0.0, jitter=0.0, linger=0.5)

    def data(self, name: str, settings: Values) -> None:
        typed: tuple[str, ...] = (".xlsx", ".xlsm")
        if name == "LabelledText":  # which read a list as its brackets and commas
            typed += (".jsonl", ".ndjson", ".json", ".parquet", ".pq")
        if name in ("LabelledText", "Puzzles", "Sudoku") and _may_hold(typed, settings):
            _fill(settings, formats=False)

    def description(self, described: Values) -> None:
        settings = described["settings"]
        described["chosen"] = ["solver", "test_rounds"]  # which sweep --store left no note of
        if settings.get("pretrained") and not described.get("origin"):
            described["origin"] = {"config": _original_config(settings, described.get("stop_ids"))}
        if (stop_ids := described.pop("stop_ids", None)) is not None:
            described["conventions"] = _conventions(described, stop_ids)
        if notation := described.get("notation"):
            notation["words"] = [notation["words"]] * 2
            notation["layout"] = {"spare": notation.pop("spare")}
        if described.get("white"):  # it was trained on deep pictures as Pillow gives them
            described["white"]["raw"] = 1

    def checkpoint(self, checkpoint: Values) -> None:
        if place := checkpoint.get("place"):
            loaders = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
            devices = [
                {"random": own["now"], "random_at_epoch_start": own["start"], "loaders": loaders}
                for own in place["devices"]
            ]
            checkpoint["place"] = {"shape": place["shape"], "devices": devices}


class To6(Step):
    """A reasoner's settings held its calibration, and those of every way of answering.

    It verified no answer, read graphs loosely, and kept the pool's examples in one group.
    """

    def model(self, task: str | None, settings: Values) -> None:
        if task == "Reasoning":
            for name in _WITHOUT_EFFECT.get(settings.get("answers", "one"), ()):
                settings.pop(name, None)
            _fill(settings, verify=False)

    def training(self, task: str | None, settings: Values) -> None:
        if task == "Reasoning":
            _take_calibration(settings)

    def description(self, described: Values) -> None:
        if described["task"] == "Reasoning":
            described["calibration"] = _take_calibration(described["settings"])
        if notation := described.get("notation"):
            whole = [
                one for one in notation["outputs"] if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", one)
            ]
            notation["literals"] = whole if notation.get("lists", [0, 0])[1] else []
            if notation["kind"] == "graph":
                notation["literals"] = notation["outputs"] if notation.pop("numbers") else []
                notation["simple"] = True

    def checkpoint(self, checkpoint: Values) -> None:
        if _task_of("", settings := checkpoint.get("hyper_parameters", {})) == "Reasoning":
            checkpoint["calibration"] = _take_calibration(settings)
        for pool in filter(None, checkpoint.get("pools", ())):
            pool["groups"] = [{name: pool.pop(name) for name in ("examples", "state", "rounds")}]

    def data(self, name: str, settings: Values) -> None:
        if name == "LabelledText":
            _fill(settings, case_sensitive=False)


_CHAIN = {3: To3(), 5: To5(), 6: To6()}


def stamp(values: Values) -> Values:
    """What is about to be written, with its format."""
    return {_KEY: FORMAT, **values}


def is_description(stored: Values) -> bool:
    """Whether a `config.json` is ours."""
    return _KEY in stored


def description(stored: Values, path: Path) -> Values:
    """A `config.json`."""
    described = deepcopy(stored | {"solver": stored["solver"]})  # which it must have
    task = _task_of(described["task"], described["settings"])
    for step in _steps_after(described.pop(_KEY), path):
        step.model(task, described["settings"])
        step.description(described)
    return described


def weights(tensors: Values, notes: Values, settings: Values, path: Path) -> Values:
    """The tensors of a `model.safetensors` with those notes, for a model of those settings."""
    for step in _steps_after(int(notes.get(_KEY, 4)), path):
        step.weights(settings, tensors)
    return tensors


def checkpoint(stored: Values) -> Values:
    """One of Lightning's, changed in place."""
    settings = stored.get("hyper_parameters", {})
    task = _task_of("", settings)
    for step in _steps_after(stored.get(_KEY, 1), "The checkpoint"):
        step.checkpoint(stored)
        step.model(task, settings)
        step.training(task, settings)
        step.weights(settings, stored["state_dict"])
    stored[_KEY] = FORMAT
    return stored


def config(stored: Values, path: object) -> Values:
    """A run's `config.yaml`, or a file for `--config`. `model` and `data` have both their keys."""
    config = deepcopy(stored)
    model = config.get("model", {"class_path": "", "init_args": {}})
    settings = model["init_args"]
    task = _task_of(model["class_path"], settings)
    recipe = config.pop("recipe", None)
    if _KEY in config:
        version = config.pop(_KEY)
    elif {"warmup", "kinetic", "watch", "compile"} <= settings.keys():
        version = 1  # odeformer wrote it, since nobody types all of those
    elif recipe == "classic" and task != "Reasoning":
        version = 1  # which had the classic settings as its defaults
    elif "plain" in settings:
        version = 4
        _fill(settings, **dict.fromkeys(_following_plain(task)))
    else:
        version = FORMAT
    for step in _steps_after(version, path):
        step.model(task, settings)
        step.training(task, settings)
        if "data" in config:
            step.data(config["data"]["class_path"], config["data"]["init_args"])
    return config


def unrecorded_split(description_file: Path) -> str:
    """The `Data.split` of a run that has no `data.json`."""
    if not description_file.exists():
        return "position"
    stored = json.loads(description_file.read_bytes())
    return description(stored, description_file).get("split", "content")


def splits_by_position(split: str) -> bool:
    """Formats 1 and 2 did, and also trained on copies of the examples that they held out."""
    return split == "position"


def may_name_a_part(split: str, path: Path) -> bool:
    """Formats 1 and 2 knew fewer names for the parts of a folder: no `eval`, no `TestData`."""
    if not splits_by_position(split):
        return True
    name = path.name.lower()
    words = [name] if path.is_dir() else re.findall(r"[^\W_]+", name)
    return any(re.fullmatch("train(ing)?|test(ing)?|val(id(ation)?)?|dev", word) for word in words)


def _steps_after(version: int, path: object) -> list[Step]:
    if version > FORMAT:
        raise UsageError(
            f"{path} has format version {version}, and this odeformer reads up to {FORMAT}. "
            "Upgrade odeformer."
        )
    return [step for number, step in _CHAIN.items() if number > version]


def _task_of(name: str, settings: Values) -> str | None:
    """A subclass is never imported on a file's word, so it is known by its settings."""
    if name in _TASKS:
        return name
    if not {"basis", "norm_eps"} <= settings.keys():
        return None
    telling = {
        "image_size": "ImageClassification",
        "confidence": "Reasoning",
        "num_classes": "TextClassification",
        "mask_id": "MaskedLanguageModeling",
        "end_id": "Translation",
        "vocab_size": "LanguageModeling",
    }
    return next((task for key, task in telling.items() if key in settings), None)


def _fill(settings: Values, **values: Any) -> None:
    for name, value in values.items():
        settings.setdefault(name, value)


def _take_calibration(settings: Values) -> Values:
    names = ("caution", "caution_when_larger", "trained_cells")
    calibration = {name: settings.pop(name) for name in names if name in settings}
    if settings.get("answers") != "many":  # the size of its validation inputs was not noted
        calibration["tested_cells"] = calibration.get("trained_cells") or 0
    return calibration


def _may_hold(suffixes: tuple[str, ...], settings: Values) -> bool:
    if not isinstance(settings.get("path"), str):
        return False
    path = Path(settings["path"]).expanduser()
    files = path.iterdir() if path.is_dir() else [path]
    moved_folder = not path.exists() and not path.suffix
    return moved_folder or any(file.suffix.lower() in suffixes for file in files)


def _following_plain(task: str | None) -> list[str]:
    names = ["entry_norm", "end_norm_eps", "pretrained"]
    if task == "ImageClassification":
        names += ["centre_pixels"]
    if task in _PREDICT_TOKENS:
        names += ["head_projection", "head_bias"]
    return names


def _spell_out_plain(settings: Values) -> None:
    """`plain` gave a model the ends of GPT-2 and ViT, through each setting that was None."""
    plain = settings.pop("plain")
    meant = {
        "entry_norm": not plain,
        "centre_pixels": not plain,
        "head_projection": not plain,
        "head_bias": not plain,
        "pretrained": plain,
        "end_norm_eps": settings.get("norm_eps", 1e-5) if plain else 1e-5,
    }
    for name, value in meant.items():
        if name in settings and settings[name] is None:
            settings[name] = value


def _conventions(described: Values, stop_ids: list[int]) -> Values:
    """A converted model's. Format 2 kept none, and ended a classifier's texts as GPT-2 stops."""
    settings = described["settings"]
    conventions = described.get("conventions") or {
        "after": stop_ids[:1] if "num_classes" in settings else [],
        "tokens": dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>"),
    }
    original = described["origin"]["config"] if settings["rotary"] and described["origin"] else {}
    longest = max(settings["context"], original.get("max_position_embeddings", 0))
    return conventions | {"stop_ids": stop_ids, "longest": longest}


def _original_config(settings: Values, stop_ids: list[int] | None) -> Values:
    """Format 2 converted only GPT-2 and ViT, and did not keep their config of transformers."""
    activation = settings["activation"].replace("gelu_tanh", "gelu_new")
    hidden = round(settings["dim"] * settings["mlp_ratio"])
    if "image_size" in settings:
        return {
            "model_type": "vit",
            "hidden_size": settings["dim"],
            "num_attention_heads": settings["heads"],
            "intermediate_size": hidden,
            "hidden_act": activation,
            "layer_norm_eps": settings["norm_eps"],
            "image_size": settings["image_size"],
            "patch_size": settings["patch_size"],
            "num_channels": settings["channels"],
        }
    end = stop_ids[0] if stop_ids else None
    return {
        "model_type": "gpt2",
        "n_embd": settings["dim"],
        "n_head": settings["heads"],
        "n_inner": hidden,
        "activation_function": activation,
        "layer_norm_epsilon": settings["norm_eps"],
        "vocab_size": settings["vocab_size"],
        "n_positions": settings.get("context"),
        "bos_token_id": end,
        "eos_token_id": end,
    }
