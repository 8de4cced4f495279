"""An image classifier: a tokenizer, the solve, and a head."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.export.signature import Inputs, Signature
from odeformer.files.images import Size, as_size, read_image
from odeformer.files.preprocessing import as_input
from odeformer.tasks.common.model import Model
from odeformer.tasks.images.config import ImageConfig
from odeformer.transformer.config import square
from odeformer.transformer.modes import without_dropout
from odeformer.transformer.products import Linear

_GRID = 8  # by default a picture becomes at most 8 × 8 tokens


class Patches(nn.Module):
    """Square patches and a class token, as in ViT (Dosovitskiy et al., 2021).

    A class token has no place in a grid, so with `only_grid` the patches' mean stands for it.
    """

    scales = (0.7, 0.7)  # of content and place: a small patch says little without its place

    def __init__(
        self, size: Size, channels: int, dim: int, patch: int | None, only_grid: bool
    ) -> None:
        super().__init__()
        patch = patch or max(2, math.ceil(max(size) / _GRID))
        self.padding = (0, -size[1] % patch, 0, -size[0] % patch)
        self.grid = math.ceil(size[0] / patch), math.ceil(size[1] / patch)
        self.count = math.prod(self.grid) + (not only_grid)
        self.project = nn.Conv2d(channels, dim, patch, patch)
        self.class_token = None if only_grid else nn.Parameter(torch.randn(dim))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.project(F.pad(images, self.padding)).flatten(2).transpose(1, 2)
        if self.class_token is None:
            return tokens
        batch = tokens.shape[0]  # len() would fix it in an exported graph
        return torch.cat([self.class_token.expand(batch, 1, -1), tokens], 1)

    def pool(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1) if self.class_token is None else tokens[:, 0]


class Convolutions(nn.Module):
    """Convolutions and attention pooling, as in Compact Transformers (Hassani et al., 2021)."""

    scales = (1.0, 0.2)

    def __init__(
        self, size: Size, channels: int, dim: int, patch: int | None, only_grid: bool
    ) -> None:
        super().__init__()
        stages = max(1, math.ceil(math.log2(patch or max(size) / _GRID)))
        if patch not in (None, 2**stages):
            raise UsageError(
                f"With tokenizer='conv', patch_size must be 2, 4, 8 and so on, not {patch}. "
                "For another size, use tokenizer='patch'."
            )
        self.grid = math.ceil(size[0] / 2**stages), math.ceil(size[1] / 2**stages)
        self.count = math.prod(self.grid)
        widths = [channels, *[max(8, dim >> n) for n in range(stages - 1, 0, -1)], dim]
        self.stages = nn.ModuleList(
            nn.Conv2d(widths[n], widths[n + 1], 3, padding=1) for n in range(stages)
        )
        self.score = Linear(dim, 1, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        # Channels last pools far faster, but vmap has no such format.
        x = images if internals.batching() else images.to(memory_format=torch.channels_last)
        for stage in self.stages:
            x = F.gelu(F.max_pool2d(stage(x), 2, ceil_mode=True))
        return x.flatten(2).transpose(1, 2)

    def pool(self, tokens: Tensor) -> Tensor:
        return (self.score(tokens).softmax(1) * tokens).sum(1)


TOKENIZERS: dict[str, type[Convolutions | Patches]] = {"conv": Convolutions, "patch": Patches}


class ImageClassifier(Model):
    """Maps images (batch, channels, height, width) to logits.

    Their values go from 0 to 1, unless the model has a `preprocessing`. Without classes, it gives
    the tokens' states.
    """

    task, pipeline = "ImageClassification", "image-classification"
    config_class = ImageConfig
    least_rotary_width = 4

    def __init__(self, **settings: Any) -> None:
        super().__init__(**square(settings))
        config, inner, dim = self.config, self.encoder.config, self.encoder.config.dim
        self.on_grid = inner.rotary is not None or inner.convolution is not None
        self.image_size, self.channels = as_size(config.image_size), config.channels
        tokenizer = TOKENIZERS[config.tokenizer]
        self.tokens = tokenizer(
            self.image_size, self.channels, dim, config.patch_size, self.on_grid
        )
        content, place = self.tokens.scales
        count = self.tokens.count
        self.positions = None if inner.rotary else nn.Parameter(place * torch.randn(count, dim))
        self.entry_norm, self.norm = self.end_norms()
        if isinstance(self.entry_norm, nn.LayerNorm | nn.RMSNorm):
            nn.init.constant_(self.entry_norm.weight, content)
        width, classes = dim * (1 + config.pool_patches), config.num_classes
        pooler = {"project": Linear(dim, config.pooler_width)} if config.pooler_width else {}
        self.head = Linear(width, classes) if classes else nn.ModuleDict(pooler)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self._pooled(images)) if self.config.num_classes else self.encode(images)

    def encode(self, images: Tensor) -> Tensor:
        """The tokens' final states, (batch, tokens, dim)."""
        grid = {"grid": self.tokens.grid} if self.on_grid else {}
        return self.norm(self.encoder(self.embed(images), **grid))

    def pooled(self, images: Tensor) -> Tensor:
        """A vector for each image: what the head reads, without dropout."""
        with without_dropout(self.modules()):
            return self._pooled(images)

    def _pooled(self, images: Tensor) -> Tensor:
        states = self.encode(images)
        if not self.config.pool_patches:
            return self.tokens.pool(states)
        patches = states[:, -math.prod(self.tokens.grid) :]
        return torch.cat([self.tokens.pool(states), patches.mean(1)], 1)

    def embed(self, images: Tensor) -> Tensor:
        """The tokens (batch, tokens, dim) at t = 0."""
        if images.shape[1:] != (self.channels, *self.image_size):
            raise UsageError(
                f"Images must have shape (batch, channels={self.channels}, {self.image_size[0]}, "
                f"{self.image_size[1]}), not {tuple(images.shape)}. Resize them, or build the "
                "model with their image_size and channels."
            )
        if not images.is_floating_point():
            raise UsageError(f"Images must be floats, not {images.dtype}. Divide them by 255.")
        centred = 4 * images - 2 if self.config.centre_pixels else images
        tokens = self.entry_norm(self.tokens(centred))
        return tokens if self.positions is None else tokens + self.positions

    def export_signature(self) -> Signature:
        def sample(batch: int, _length: int) -> Inputs:
            shape, generator = (batch, self.channels, *self.image_size), torch.Generator()
            return {"images": torch.rand(shape, generator=generator.manual_seed(batch))}

        return Signature(sample=sample, free_axes={"images": {0: "batch"}})

    def preprocess(self, paths: Iterable[str | Path]) -> Tensor:
        """Picture files as a batch, read as they were in training."""
        form = self.image_size, self.channels, self.preprocessing, self.white
        pixels = np.stack([read_image(Path(path), *form) for path in paths])
        return as_input(torch.from_numpy(pixels), self.preprocessing).to(next(self.parameters()))
