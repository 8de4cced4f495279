"""Reading a config of transformers, so that no option in it goes unnoticed."""

import json
import re
import warnings
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from odeformer.errors import UsageError
from odeformer.pretrained import generation
from odeformer.pretrained.families import FAMILIES
from odeformer.pretrained.family import Family, Head, Settings
from odeformer.pretrained.heads import BARE_ENDS

_NEVER = ("auto_map", "quantization_config", "pruned_heads")
_OPTIONS = dict.fromkeys(("add_cross_attention", "is_decoder", "is_encoder_decoder"), (False,))
_READ = (
    "architectures hidden_size id2label intermediate_size max_position_embeddings model_type "
    "num_attention_heads num_hidden_layers num_labels problem_type tie_word_embeddings vocab_size"
)
_HARMLESS = re.compile(  # to the result in evaluation mode
    r"_.*|.*(dropout|dropout_prob|pdrop|dtype|_token_ids?|_version)|(summary|pooler|unsloth|sbert)_.*"
    r"|attn_implementation|chunk_size_feed_forward|cross_attention_hidden_size|finetuning_task"
    r"|gradient_checkpointing|initializer_range|label2id|output_past|prefix|return_dict"
    r"|sentence_transformers|task_specific_params|tf_legacy_loss|tie_encoder_decoder"
    r"|tokenizer_class|torchscript|transformers\.js_config|use_bfloat16"
)


class Original(NamedTuple):
    """A model of transformers. Its config has that library's defaults filled in."""

    family: Family
    architecture: str
    config: Any

    @property
    def head(self) -> Head:
        return self.family.heads[self.architecture]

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


def read_json(path: Path, kind: type = dict) -> Any:
    """Empty, if there is no such file."""
    try:
        found = json.loads(path.read_text("utf-8-sig")) if path.exists() else kind()
        if not isinstance(found, kind):
            raise ValueError(f"it holds no {kind.__name__}")
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}). Copy it again.") from None
    return found


def require_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError(
            "Converting a model needs the transformers extra. In a checkout of odeformer-torch, "
            "run: pip install '.[transformers]'"
        ) from None
    return transformers


def original(stored: dict[str, Any], name: object) -> Original:
    """What a `config.json` describes, if we can reproduce it."""
    kind, architectures = stored.get("model_type"), stored.get("architectures") or []
    family = FAMILIES.get(str(kind))
    if family is None or not set(architectures) <= set(family.heads):
        raise UsageError(
            f"{name} is a {', '.join(architectures) or 'model'} of the type {kind}, which is not "
            f"supported. These are: {', '.join(family.heads if family else FAMILIES)}."
        )
    for option in filter(stored.get, _NEVER):
        raise UsageError(
            f"{name} has {option} in its config, which is not supported: a model's own code is "
            "never run, and its weights must be whole."
        )
    transformers = require_transformers()
    try:
        config = transformers.AutoConfig.for_model(**deepcopy(stored))
    except Exception as error:  # the library's checks raise classes of their own
        raise UsageError(f"The config of {name} is damaged: {error}") from None
    for option, valid in {**_OPTIONS, **family.options}.items():
        if (value := getattr(config, option, valid[0])) not in valid:
            raise UsageError(
                f"{name} has {option}={value}, which is not supported. It must be "
                f"{' or '.join(map(str, valid))}."
            )
    return Original(family, next(iter(architectures or family.heads)), config)


def unknown_options(stored: dict[str, Any], source: Original) -> list[str]:
    """But for those that transformers writes into every config, at their defaults."""
    family, usual = source.family, type(source.config)().to_dict()
    known = {*f"{_READ} {family.known}".split(), *_OPTIONS, *family.options, *family.zeros}
    return [
        option
        for option, value in stored.items()
        if option not in known and not generation.is_option(option)
        if not _HARMLESS.fullmatch(option) and usual.get(option, ...) != value
    ]


def warn_of(options: Iterable[str], file: str) -> None:
    if options := sorted(options):
        warnings.warn(
            f"The model's {file} has {', '.join(options)}, which odeformer does not know and "
            "ignores. Compare the results with those of transformers.",
            stacklevel=3,
        )
