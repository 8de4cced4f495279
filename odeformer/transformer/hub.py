"""The Hugging Face Hub's conventions: names in place of folders, and a model card."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import nn

from odeformer.errors import UsageError
from odeformer.files.safe import write_text
from odeformer.transformer import saving

CARD = "README.md"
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
_CURES = {  # by the class of the client's error, the narrowest first
    "GatedRepoError": "Ask for access on its page, and log in with `hf auth login`",
    "RevisionNotFoundError": "Check the revision",
    "RepositoryNotFoundError": "Check the name, and log in if the model is private",
    "HFValidationError": "Check the name",
    "HfHubHTTPError": "Try again later, check your access token",
    **dict.fromkeys(
        ("ConnectionError", "TransportError", "LocalEntryNotFoundError"),
        "It cannot be reached: check the network connection and HF_HUB_OFFLINE",
    ),
}


class Shareable(nn.Module):
    """A module that its settings build again. As it stands it serves a bare transformer.

    Attributes:
        task: What stored files call it.
        pipeline: The Hub's tag for what it does.
    """

    task: ClassVar[str] = "ODETransformer"
    pipeline: ClassVar[str | None] = None

    def description(self: Any) -> dict[str, Any]:
        """What `config.json` says of it, but for the solver."""
        described = {"task": self.task, "settings": self.config.settings()}
        if type(norm := self.final_norm) is nn.LayerNorm:
            affine = {"elementwise_affine": norm.elementwise_affine, "bias": norm.bias is not None}
            described["final_norm"] = {"eps": norm.eps, **affine}
        elif not isinstance(norm, nn.Identity):
            raise UsageError(f"Of final norms only nn.LayerNorm can be stored, not {norm}.")
        return described

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        """A new module of that description, with its `solver`."""
        model = cls(**described["settings"], solver=described["solver"])
        if norm := described.get("final_norm"):
            model.final_norm = nn.LayerNorm(described["settings"]["dim"], **norm)
        return model

    def write_files(self, folder: Path) -> None:
        """Whatever it stores beside its description and weights."""

    def read_files(self, folder: Path, described: dict[str, Any]) -> None:
        """What `write_files` wrote."""

    def save_pretrained(self, save_directory: str | PathLike[str]) -> None:
        """Write the model into a folder, with a model card unless the folder has one."""
        folder = Path(save_directory).expanduser()
        saving.save(self, folder)
        if not (folder / CARD).exists():
            write_text(folder / CARD, _card(self, saving.read_config(folder)))

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | PathLike[str], *, revision: str | None = None
    ) -> Self:
        """A model of this class that `save_pretrained` or `fit` wrote, in evaluation mode."""
        folder = locate(name_or_folder, saving.FILES, revision)
        if (task := saving.read_config(folder)["task"]) != cls.task:
            raise UsageError(
                f"{name_or_folder} holds a model for {task}, not a {cls.__name__}. "
                "of.from_pretrained opens any kind."
            )
        return saving.restore(cls, folder)


def locate(name: str | PathLike[str], files: Sequence[str], revision: str | None) -> Path:
    """The folder of that name, or else the Hub's cache of the model, holding those `files`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if not isinstance(name, str) or path.exists() or path.is_absolute() or name.startswith("."):
        raise FileNotFoundError(f"{name} is not a folder. Give a model's folder or its Hub name.")
    import huggingface_hub

    with asking_the_hub(name):
        found = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[*files])
    return Path(found)


@contextmanager
def asking_the_hub(name: str) -> Iterator[None]:
    """The client often wraps the true cause in an error that blames the network."""
    try:
        yield
    except Exception as error:
        causes = [cause for cause in (error.__cause__, error) if cause is not None]
        kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
        reason = " ".join(str(getattr(causes[0], "server_message", None) or causes[0]).split())
        cure = next((cure for kind, cure in _CURES.items() if kind in kinds), None)
        if cure is None:  # such as a full disk
            raise OSError(f"{name} could not be put into the Hub's cache: {reason}") from error
        raise FileNotFoundError(
            f"{name} is not a folder, and the Hugging Face Hub did not give it ({reason}). {cure}, "
            "or download the model and give its folder."
        ) from error


def _card(model: Shareable, config: dict[str, Any]) -> str:
    from huggingface_hub import ModelCardData

    header = ModelCardData(
        library_name="odeformer",
        pipeline_tag=model.pipeline,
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
