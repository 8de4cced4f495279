"""The settings of an image classifier, beside those of its transformer."""

from dataclasses import MISSING, dataclass
from functools import partial

from odeformer import checks
from odeformer.files.images import as_size
from odeformer.settings import setting
from odeformer.tasks.common.config import BARE, FROM_DATA, ModelConfig, two_or_more


@dataclass(frozen=True, kw_only=True)
class ImageConfig(ModelConfig):
    num_classes: int = setting(
        MISSING, f"The number of classes.{FROM_DATA}{BARE}", partial(checks.whole, least=0)
    )
    image_size: int | list[int] = setting(MISSING, f"A side, or [height, width].{FROM_DATA}")
    channels: int = setting(3, f"1 for grey, 3 for colour.{FROM_DATA}", checks.whole)
    tokenizer: str = setting(
        "conv",
        "conv, convolutions with attention pooling, or patch, with a class token.",
        partial(checks.one_of, valid=("conv", "patch")),
    )
    patch_size: int | None = setting(
        None, "Pixels a side for each token; by default for at most 8 × 8 tokens.", checks.whole
    )
    centre_pixels: bool = setting(True, "Whether values from 0 to 1 are spread from -2 to 2.")
    pool_patches: bool = setting(
        False, "Whether the head also reads the patches' mean, as DINOv2's."
    )
    pooler_width: int | None = setting(
        None, "Of a bare ViT's pooler, which only the way back to transformers needs.", checks.whole
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_classes:
            two_or_more("num_classes", self.num_classes)
        object.__setattr__(self, "image_size", list(as_size(self.image_size)))
