"""The arguments of a transformer's call: checked, and prepared for the blocks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.transformer import masks
from odeformer.transformer.config import NEAR_BLOCKS, TransformerConfig
from odeformer.transformer.neighbours import Links, check_edges, lattice, links_of
from odeformer.transformer.rotary import rotation_of
from odeformer.transformer.scope import WAVES, CallInputs, tensors_in

_BUILT_IN = ("positions", "grid", "attention_bias", "edges", "condition")
_TORCHS = ("mask", "src_key_padding_mask", "is_causal")


class Call:
    def __init__(
        self,
        config: TransformerConfig,
        attention_mask: Tensor | None,
        context: Tensor | None,
        context_mask: Tensor | None,
        keywords: dict[str, Any],
    ) -> None:
        self.config, self.context = config, context
        self.keywords = {k: v for k, v in keywords.items() if v is not None or k not in _BUILT_IN}
        self.mask = masks.as_mask("attention_mask", attention_mask, queries=True)
        self.context_mask = masks.as_mask("context_mask", context_mask)

    def tensors(self) -> list[Tensor]:
        return tensors_in([self.context, self.keywords])

    def inputs(self, x: Tensor) -> CallInputs:
        config, mask, keywords = self.config, self.mask, dict(self.keywords)
        check_tokens("x", x, config.dim)
        if mask is not None:
            _check_mask(mask, *x.shape[:2])
        keep = None if mask is None else masks.real_tokens(mask)
        own_block, bias = callable(config.block), None
        if not own_block:
            self._check_for_built_in()
            bias = _bias(keywords.get("attention_bias"), x, config.heads)
            torchs = {name: keywords[name] for name in _TORCHS if name in keywords}
            if torchs:
                mask, keep, bias = masks.with_torchs(mask, keep, bias, x, config.heads, **torchs)
        grid = _grid(keywords.get("grid"), x.shape[1])
        inputs = CallInputs(
            frequencies=torch.arange(1, WAVES + 1, device=x.device)[:, None, None],
            rate=math.pi / config.depth,
            causal=config.causal,
            mask=mask,
            real=None if keep is None else keep[..., None],
            context=self._context(x),
            context_mask=self.context_mask,
            condition=self._condition(keywords, x, keep),
        )
        if own_block:  # which makes its own sense of the rest
            return replace(inputs, keywords=keywords)
        rotation = None
        if config.rotary is not None:
            positions = _positions(self.keywords.get("positions"), grid, keep, x)
            rotation = rotation_of(config, positions, x.dtype)
        return replace(
            inputs,
            attn_mask=_attn_mask(mask, keep, bias, config.causal),
            is_causal=config.causal,
            context_attn_mask=masks.attention_mask(self.context_mask, False),
            rotation=rotation,
            grid=grid,
            links=self._links(x, grid, mask, bias) if config.block in NEAR_BLOCKS else None,
        )

    def _check_for_built_in(self) -> None:
        config = self.config
        if self.context is not None and not config.cross_attention:
            raise UsageError("A context needs a transformer built with cross_attention=True.")
        for name in self.keywords:
            checks.one_of("keyword for a built-in block", name, _BUILT_IN + _TORCHS)
        if "positions" in self.keywords and config.rotary is None:
            raise UsageError("positions need a transformer built with rotary, such as 10000.")
        if "condition" in self.keywords and config.condition_dim is None:
            raise UsageError("A condition needs a transformer built with condition_dim, its width.")
        if "edges" in self.keywords and config.block not in NEAR_BLOCKS:
            raise UsageError("edges need a transformer built with block='near'.")

    def _context(self, x: Tensor) -> Tensor | None:
        context, mask = self.context, self.context_mask
        if context is None:
            if self.config.cross_attention or mask is not None:
                raise UsageError("With cross_attention or a context_mask, the call needs context=.")
            return None
        check_tokens("context", context, self.config.dim)
        if context.shape[0] != x.shape[0]:
            raise UsageError(f"The context has a batch of {len(context)}, but x has {len(x)}.")
        if mask is None:
            return context.view_as(context)  # a node of ours, where backward passes can stop
        if mask.shape != context.shape[:2]:
            raise UsageError(
                f"context_mask has shape {tuple(mask.shape)}, but the context needs "
                f"(batch, tokens) = {tuple(context.shape[:2])}."
            )
        return torch.where(mask[..., None], context, 0)

    def _condition(self, keywords: dict[str, Any], x: Tensor, keep: Tensor | None) -> Tensor | None:
        """It is taken out of `keywords`."""
        if (width := self.config.condition_dim) is None:
            return None
        condition, (batch, tokens, _) = keywords.pop("condition", None), x.shape
        shapes = (batch, width), (batch, tokens, width)
        usable = isinstance(condition, Tensor) and condition.is_floating_point()
        if not usable or condition.shape != shapes[condition.ndim == 3]:
            raise UsageError(
                f"condition must be a float tensor of shape (batch, condition_dim) = {shapes[0]} "
                f"or (batch, tokens, condition_dim) = {shapes[1]}, not {_described(condition)}. "
                "Embed a class first, and give zeros for no condition."
            )
        if keep is not None and condition.ndim == 3:
            return torch.where(keep[..., None], condition, 0)
        return condition.view_as(condition)

    def _links(
        self, x: Tensor, grid: tuple[int, int] | None, real: Tensor | None, bias: Tensor | None
    ) -> Links:
        (batch, tokens, _), kinds = x.shape, self.config.kinds_of_edge
        if (real is not None and real.ndim == 3) or (
            self.config.block == "near" and bias is not None
        ):
            raise UsageError("A near block takes no mask or bias for pairs of tokens. Give edges=.")
        if (edges := self.keywords.get("edges")) is not None:
            check_edges(edges, batch, tokens, kinds)
        elif kinds != (needed := 4 if grid else 2):
            raise UsageError(
                f"A {'grid' if grid else 'sequence'} needs edge_kinds={needed}, not {kinds}. "
                "Build the transformer with that, or call it with grid= or edges=."
            )
        else:
            edges = lattice(*grid or (1, tokens), grid is not None, x.device)
        real = x.new_ones(batch, tokens, dtype=torch.bool) if real is None else real
        return links_of(edges.to(x.device), real, kinds)


def _bias(bias: Any, x: Tensor, heads: int) -> Tensor | None:
    """(batch or 1, heads or 1, queries, keys)."""
    if bias is None:
        return None
    full = (x.shape[0], heads, x.shape[1], x.shape[1])
    usable = isinstance(bias, Tensor) and bias.is_floating_point() and bias.ndim <= 4
    if not usable or any(
        n not in (1, m) for n, m in zip(bias.shape[::-1], full[::-1], strict=False)
    ):
        raise UsageError(
            "attention_bias must be a float tensor that broadcasts to (batch, heads, queries, "
            f"keys) = {full}, not {_described(bias)}. Give one for each sample as "
            "bias[:, None], and booleans as attention_mask."
        )
    return bias.to(x.dtype)[(None,) * (4 - bias.ndim)].expand(-1, -1, *full[2:])


def _attn_mask(
    mask: Tensor | None, keep: Tensor | None, bias: Tensor | None, causal: bool
) -> Tensor | None:
    visible = masks.attention_mask(mask, causal)
    if bias is None:
        return visible
    if keep is not None:  # nothing reads a padded query's result, unless it is NaN
        bias = torch.where(keep[:, None, :, None], bias, bias.nan_to_num(0, 0))
    if visible is None and causal:
        visible = masks.causal_mask(bias.shape[-1], bias.device)
    return bias if visible is None else torch.where(visible, bias, -math.inf)


def check_tokens(name: str, x: Tensor, dim: int) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise UsageError(f"{name} must be a float tensor, not {got}. Embed token ids first.")
    if x.ndim != 3 or x.shape[-1] != dim:
        raise UsageError(
            f"{name} must have shape (batch, tokens, dim={dim}), not {tuple(x.shape)}."
        )


def _check_mask(mask: Tensor, batch: int, keys: int) -> None:
    if mask.ndim == 2:
        fits = mask.shape == (batch, keys)
    else:
        fits = mask.shape[1:] == (keys, keys) and mask.shape[0] in (1, batch)
    if not fits:
        raise UsageError(
            f"attention_mask has shape {tuple(mask.shape)}, but x needs (batch, tokens) = "
            f"{(batch, keys)} or (batch, queries, keys) = {(batch, keys, keys)}."
        )


def _grid(grid: Any, tokens: int) -> tuple[int, int] | None:
    if grid is None:
        return None
    pair = isinstance(grid, Sequence) and len(grid) == 2
    whole = pair and all(isinstance(n, int | torch.SymInt) and n > 0 for n in grid)
    if not whole or grid[0] * grid[1] != tokens:
        raise UsageError(
            f"grid must be (rows, columns), two whole numbers whose product is the {tokens} "
            f"tokens of x, not {grid!r}."
        )
    return grid[0], grid[1]


def _positions(given: Any, grid: tuple[int, int] | None, keep: Tensor | None, x: Tensor) -> Tensor:
    """(batch or 1, tokens, axes)."""
    batch, tokens, _ = x.shape
    if given is None:
        count = torch.arange(tokens, device=x.device)[None]
        if grid is not None:
            return torch.stack([count // grid[1], count % grid[1]], -1)
        return (count if keep is None else keep.long().cumsum(1) - 1)[..., None]
    if (
        not isinstance(given, Tensor)
        or given.dtype == torch.bool
        or given.ndim not in (2, 3)
        or given.shape[0] not in (1, batch)
        or given.shape[1] != tokens
        or 0 in given.shape[2:]
    ):
        raise UsageError(
            f"positions must be numbers of shape (batch, tokens) = {(batch, tokens)} or "
            f"(batch, tokens, axes), not {_described(given)}."
        )
    if given.dtype in (torch.float16, torch.bfloat16):
        raise UsageError(
            f"positions in {given.dtype} are too coarse. Give them in float32 or wider."
        )
    given = (given if given.ndim == 3 else given[..., None]).to(x.device)
    return given if keep is None else torch.where(keep[..., None], given, 0)


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__
