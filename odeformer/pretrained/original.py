"""A model of transformers, as its config describes it."""

from copy import deepcopy
from dataclasses import fields
from importlib import import_module
from typing import Any, NamedTuple

from odeformer.errors import UsageError
from odeformer.pretrained.families import FAMILIES
from odeformer.pretrained.family import Family, Head, Settings
from odeformer.pretrained.heads import BARE_ENDS
from odeformer.pretrained.options import Options, blaming

OPTIONS = Options(  # of every family
    applied="architectures hidden_size id2label intermediate_size max_position_embeddings "
    "model_type num_attention_heads num_hidden_layers num_labels problem_type "
    "tie_word_embeddings vocab_size *_token_id",
    harmless="_* *dropout* *_pdrop chunk_size_feed_forward dtype initializer_range label2id "
    "output_* return_dict transformers_version use_cache",
    only={
        "auto_map": (None, {}),  # the model's own code, which is never run
        **dict.fromkeys(("per_layer_config", "pruned_heads", "quantization_config"), (None, {})),
        **dict.fromkeys(("attention_chunk_size", "transformers_weights"), (None,)),
        "is_encoder_decoder": (False,),
    },
)


class Original(NamedTuple):
    """Its config has that library's defaults filled in."""

    family: Family
    architecture: str
    config: Any

    @property
    def head(self) -> Head:
        return self.family.heads[self.architecture]

    @property
    def model_class(self) -> Any:
        return getattr(import_module("transformers"), self.architecture)

    def settings(self) -> Settings:
        """Of our model, which has a weight set for each layer."""
        config = self.config
        settings = {
            "dim": config.hidden_size,
            "heads": config.num_attention_heads,
            "depth": config.num_hidden_layers,
            "weight_sets": config.num_hidden_layers,
            "block": "sequential",
            "time_conditioning": False,
            **self.family.settings(config),
            **(self.family.classifier if self.head.classifies else {}),
            **self.head.settings(config),
        }
        declared = {one.name for one in fields(self.head.model.config_class)}
        ends = {name: value for name, value in BARE_ENDS.items() if name in declared}
        return {"pretrained": True, "end_norm_eps": settings["norm_eps"]} | ends | settings

    def without_head(self) -> "Original":
        bare = (name for name, head in self.family.heads.items() if head.bare)
        return self._replace(architecture=next(bare, self.architecture))


def original(stored: dict[str, Any], name: object) -> Original:
    """What a `config.json` describes, if we can reproduce it."""
    kind, architectures = stored.get("model_type"), stored.get("architectures") or []
    family = FAMILIES.get(str(kind))
    if family is None or not set(architectures) <= set(family.heads):
        raise UsageError(
            f"{name} is a {', '.join(architectures) or 'model'} of the type {kind}, which is not "
            f"supported. These are: {', '.join(family.heads if family else FAMILIES)}."
        )
    try:
        from transformers import AutoConfig
    except ImportError:
        raise ImportError(
            "Converting a model needs the transformers extra. In a checkout of odeformer-torch, "
            "run: pip install '.[transformers]'"
        ) from None
    # An implementation may name a kernel on the Hub, which transformers would fetch and run.
    stored = {key: value for key, value in stored.items() if "_implementation" not in key}
    with blaming(f"The config of {name} is damaged"):
        config = AutoConfig.for_model(**deepcopy(stored))
    # What its class does not declare, transformers never reads, but for the few in `only`.
    options, defaults = OPTIONS | family.options, type(config)().to_dict()
    changed = {
        key: value
        for key, value in (stored | config.to_dict()).items()
        if key in options.only or value != defaults.get(key, value)
    }
    options.check(changed, "config.json")
    return Original(family, next(iter(architectures or family.heads)), config)
