"""The Hugging Face Hub's conventions: names in place of folders, and a model card."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import nn

from odeformer.errors import UsageError
from odeformer.files import write_text

CARD = "README.md"
_PIPELINES = {
    "ImageClassification": "image-classification",
    "LanguageModeling": "text-generation",
    "MaskedLanguageModeling": "fill-mask",
    "TextClassification": "text-classification",
    "Translation": "translation",
}
_CARD = """---
{header}
---

# {task}

A transformer whose depth is an ODE solve, with {parameters:,} parameters. It opens with odeformer
(the distribution `odeformer-torch`).

```python
import odeformer as of

model = of.from_pretrained("this folder, or its name on the Hub")
```

| setting | value |
| --- | --- |
{settings}
"""


class Shareable(nn.Module):
    """`saving` knows every subclass, so it is imported on use."""

    def save_pretrained(self, save_directory: str | PathLike[str]) -> None:
        """Write the model into a folder, with a model card unless the folder has one."""
        from odeformer.models import saving

        folder = Path(save_directory).expanduser()
        saving.save(self, folder)
        if not (folder / CARD).exists():
            write_text(folder / CARD, _card(self, saving.read_config(folder)))

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | PathLike[str], *, revision: str | None = None
    ) -> Self:
        """A model of this class that `save_pretrained` or `fit` wrote, in evaluation mode."""
        from odeformer.models import saving

        model = saving.load(locate(name_or_folder, saving.FILES, revision))
        if not isinstance(model, cls):
            raise UsageError(
                f"{name_or_folder} holds a {type(model).__name__}, not a {cls.__name__}. "
                "of.from_pretrained opens any kind."
            )
        return model


def locate(name: str | PathLike[str], files: Sequence[str], revision: str | None) -> Path:
    """The folder of that name, or else the Hub's cache of the model, holding those `files`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if not isinstance(name, str) or path.exists() or path.is_absolute() or name.startswith("."):
        raise FileNotFoundError(f"{name} is not a folder. Give a model's folder or its Hub name.")
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[*files])
        )
    except Exception as error:  # the library passes on its HTTP client's own
        reason = " ".join(str(error).split())[:200]
        raise FileNotFoundError(
            f"{name} is not a folder, and the Hugging Face Hub did not give it ({reason}). Check "
            "the name, or download the model and give its folder."
        ) from None


def _card(model: nn.Module, config: dict[str, Any]) -> str:
    from huggingface_hub import ModelCardData

    header = ModelCardData(
        library_name="odeformer",
        pipeline_tag=_PIPELINES.get(config["task"]),
        base_model=config.get("base_model"),
        tags=["neural-ode"],
    )
    settings = config["settings"] | {f"solver.{k}": v for k, v in config["solver"].items()}
    return _CARD.format(
        header=header.to_yaml(),
        task=config["task"],
        parameters=sum(weight.numel() for weight in model.parameters()),
        settings="\n".join(f"| {k} | {v} |" for k, v in settings.items() if v is not None),
    )
