"""Which model of transformers a converted model is now."""

from typing import Any

import torch

from odeformer.errors import UsageError
from odeformer.integrate.solver import step_count
from odeformer.pretrained.families import FAMILIES
from odeformer.pretrained.family import PROBLEMS
from odeformer.pretrained.original import Original, original
from odeformer.tasks.common.model import Model

# These change nothing that the original computes, or go into its weights or its other files.
_FREE = "basis dropout label_mean label_scale mask_id pooler_width pretrained zero_init"


def original_of(model: Model) -> Original:
    """With its labels and layers as they are now, or an error that names what has no place."""
    if not isinstance(model, Model) or model.origin is None:
        raise UsageError(
            "Only a model that odeformer convert made, or that was fine-tuned from one, can go "
            "back to transformers. Export this one to ONNX."
        )
    settings, classes = model.settings, model.settings.get("num_classes")
    stored = dict(model.origin["config"])
    family, depth = FAMILIES[stored["model_type"]], settings["depth"]
    if settings["weight_sets"] != depth or settings["sandwich"] or settings["basis"] != "piecewise":
        raise UsageError(
            "This model is folded, and transformers has a weight set for each layer. Export it to "
            "ONNX, or start again from a conversion without --weight_sets and --sandwich."
        )
    if model.solver.method != "euler" or step_count(model.solver, depth) != depth:
        raise UsageError(
            "A layer of transformers is one step of Euler. To run this model's weights so, give "
            f"--solver.method euler --solver.steps {depth}"
        )
    fitting = [
        name
        for name, head in family.heads.items()
        if isinstance(model, head.model) and head.bare == (classes == 0)
    ]
    if not fitting:
        raise UsageError(
            f"A model for {model.task} is none of the architectures that {stored['model_type']} "
            f"can go back to: {', '.join(family.heads)}."
        )
    target = original(stored | {"architectures": fitting[:1]}, "The original")
    if family.any_size and len(set(settings["image_size"])) > 1:
        raise UsageError(
            f"transformers keeps a square of positions, and this model has image_size="
            f"{settings['image_size']}. Export it to ONNX."
        )
    _update(target.config, model)
    _compare(model, target)
    return target


def _update(config: Any, model: Model) -> None:
    settings = model.settings
    config.num_hidden_layers = settings["depth"]
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1] * settings["depth"]
    if "tied_head" in settings:
        config.tie_word_embeddings = settings["tied_head"]
    elif settings["image_size"] != [config.image_size] * 2:
        height, width = settings["image_size"]
        config.image_size = height if height == width else [height, width]
    if hasattr(config, "use_mask_token"):  # which only pretraining uses
        config.use_mask_token = False
    if count := settings.get("num_classes"):
        names = model.classes or [f"LABEL_{n}" for n in range(count)]
        config.id2label = dict(enumerate(names))
        config.label2id = {name: n for n, name in enumerate(names)}
        config.problem_type = PROBLEMS[settings.get("labels", "classes")]


def _compare(model: Model, target: Original) -> None:
    with torch.device("meta"):
        wanted = target.head.model(**target.settings()).settings
    free = set(_FREE.split())
    if target.head.bare:
        free.add("head_activation")  # of its pooler
    if not target.head.classifies:
        free |= {"pooling", "unit_vectors"}
    if wanted.get("sliding") is False:  # so the original has no limit
        free |= {"sliding", "context"}
    changed = [
        f"{name}={value}, where it needs {wanted[name]}"
        for name, value in model.settings.items()
        if name not in free and value != wanted[name]
    ]
    if changed:
        raise UsageError(
            f"This model is no {target.architecture}: it has {'; '.join(changed)}. Export it to "
            "ONNX, or fine-tune the conversion again without those settings."
        )
