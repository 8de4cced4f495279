"""The head that a converted model gets for another task."""

from odeformer.pretrained.families import FAMILIES
from odeformer.pretrained.family import Settings
from odeformer.tasks.common.model import Model

# What our own models have around the solve, and those of transformers lack unless a family says so.
BARE_ENDS = dict.fromkeys(("entry_norm", "centre_pixels", "head_projection", "head_bias"), False)


def new_head(source: Model, classifies: bool) -> Settings:
    """A classifier is shaped as its family's are in transformers, so that it can go back there."""
    classes = source.settings.get("num_classes")  # None if it predicts tokens, 0 if it is bare
    if classes != 0 and classifies == (classes is not None):
        return {}
    plain: Settings = {"head_activation": None, "pooling": "mean", "unit_vectors": False}
    if source.config.pretrained:
        plain |= {"head_projection": False, "head_bias": False}
    family = FAMILIES.get((source.origin or {}).get("config", {}).get("model_type"))
    return plain | dict(family.classifier if family and classifies else {})
