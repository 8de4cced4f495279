"""A transformer whose depth is an ODE solve."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.fields.blocks import BLOCKS, Block
from odeformer.fields.config import BlockConfig, TransformerConfig
from odeformer.fields.custom import CustomBlock
from odeformer.fields.field import BASES, Field, with_noise
from odeformer.fields.scope import Cache, Scope, bind
from odeformer.integrate.methods import METHODS
from odeformer.integrate.runner import gradient_mode
from odeformer.integrate.solution import Solution, Stats
from odeformer.integrate.solve import Times, solve
from odeformer.integrate.solver import Solver, as_solver, step_count
from odeformer.models import torch_encoder
from odeformer.models.hub import Shareable
from odeformer.settings import keywords_of

_PADDING_LIMIT = 256  # larger padding, or NaN, is zeroed so that it cannot fail a solve


class ODETransformer(Shareable):
    """Solves dX/dt = F(x) + G(x, X) from t = 0 to `depth`. It has no embedding or head."""

    @keywords_of(TransformerConfig)
    def __init__(
        self,
        dim: int,
        heads: int,
        depth: int,
        *,
        solver: Solver | Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.config = whole = TransformerConfig(dim=dim, heads=heads, depth=depth, **settings)
        self._settings = whole.settings()
        shaping = [declared.name for declared in fields(BlockConfig)][:-1]
        config = BlockConfig(**{name: self._settings[name] for name in shaping})
        block, weight_sets, basis = whole.block, whole.weight_sets, whole.basis
        sandwich, time_conditioning = whole.sandwich, whole.time_conditioning
        if not callable(block):
            checks.one_of("block", block, BLOCKS)
        self.dim, self.depth, self.weight_sets, self.basis = dim, depth, weight_sets, basis
        self.causal, self.cross_attention = whole.causal, whole.cross_attention
        self.dropout = whole.dropout

        def make(timed: bool, first: bool) -> Block:
            own = replace(
                config,
                time_conditioning=timed and time_conditioning,
                first_layer=first and weight_sets == depth and basis == "piecewise",
            )
            return CustomBlock(block, own) if callable(block) else BLOCKS[block](own)

        self.before = nn.ModuleList(make(False, n == 0) for n in range(sandwich))
        self.blocks = nn.ModuleList(make(True, n + sandwich == 0) for n in range(weight_sets))
        self.after = nn.ModuleList(make(False, False) for _ in range(sandwich))
        self.final_norm: nn.Module = nn.Identity()  # only `from_torch` sets one
        if basis == "smooth":  # a blend of independent draws would shrink between the sets
            for other in self.blocks[1:]:
                other.load_state_dict(self.blocks[0].state_dict())
        self.solver = as_solver(solver)
        self.stats = Stats()
        self._compiling: dict[str, Any] | None = None

    @classmethod
    def from_config(
        cls, config: TransformerConfig, solver: Solver | Mapping[str, Any] | None = None
    ) -> "ODETransformer":
        return cls(**config.settings(), solver=solver)

    @classmethod
    def from_torch(cls, encoder: nn.TransformerEncoder, **settings: Any) -> "ODETransformer":
        """A copy of an encoder with `norm_first=True` that gives the same outputs.

        It has a weight set per layer under Euler, and always takes the batch first. `settings`
        may give `solver`, `causal`, `dropout` and `time_conditioning`.
        """
        for name in settings:
            checks.one_of("setting", name, ("solver", "causal", "dropout", "time_conditioning"))
        model = cls(**(torch_encoder.settings(encoder) | settings))
        torch_encoder.copy_weights(encoder, model)
        return model.train(encoder.training)

    @property
    def solver(self) -> Solver:
        """Set it to run the same weights another way."""
        return self._solver

    @solver.setter
    def solver(self, solver: Solver) -> None:
        solver = as_solver(solver)
        if not self.blocks[0].has_skip:
            _check_without_skip(solver, self.depth)
        self._solver = solver

    def compile(self, **options: Any) -> None:
        """Compile the field in place, with the options of `torch.compile`.

        This works under every solver, and a new step count compiles nothing again.
        """
        self._compiling = options

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        """Map tokens (batch, tokens, dim) to the same shape.

        The masks are (batch, tokens), true or 1 for a real token.
        """
        return self.solve(x, attention_mask, context, context_mask).state

    def solve(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        *,
        times: Times | None = None,
        kinetic: bool = False,
    ) -> Solution:
        """As the call, but the whole `Solution`. Its path lies inside any sandwich layers."""
        return self._solve(x, self._bind(attention_mask, context, context_mask), times, kinetic)

    def field(
        self,
        attention_mask: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> nn.Module:
        """The module f(t, X), with masks, context, dropout and autocast bound for one solve."""
        return self._field(self._bind(attention_mask, context, context_mask))

    def _field(self, scope: Scope) -> Field:
        field = BASES[self.basis](self.blocks, self.depth, scope, self.dropout * self.training)
        # Under torch.compile a solve may have to run outside the graph. Its field need not.
        field.compiling = {} if torch.compiler.is_compiling() else self._compiling
        return field

    def _bind(
        self,
        attention_mask: Tensor | None,
        context: Tensor | None,
        context_mask: Tensor | None,
        cache: Cache | None = None,
    ) -> Scope:
        if context is not None:
            if not self.cross_attention and not isinstance(self.blocks[0], CustomBlock):
                raise UsageError("A context needs a transformer built with cross_attention=True.")
            self._check_tokens("context", context)
        elif self.cross_attention or context_mask is not None:
            raise UsageError("With cross_attention or a context_mask, the call needs context=.")
        return bind(self.causal, attention_mask, context, context_mask, cache)

    def _solve(
        self, x: Tensor, scope: Scope, times: Times | None = None, kinetic: bool = False
    ) -> Solution:
        self._check_tokens("x", x)
        _check_scope(x, scope)
        if self.training and torch.is_grad_enabled():
            self.check_trainable(self.solver)
        field = self._field(scope)
        dtype = field.dtype or x.dtype
        if x.dtype != dtype and torch.float64 in (x.dtype, dtype):
            raise UsageError(f"x is {x.dtype} but the weights are {dtype}. Convert one of them.")
        if field.real is not None:
            x = torch.where(field.real | (x.abs() < _PADDING_LIMIT), x, 0)
        x = self._layers(self.before, 0, x.to(dtype), scope)
        # On one new token, torchdiffeq's set-up would cost as much as the field.
        solver = self.solver if scope.cache is None else _natively(self.solver)
        solution = solve(field, x, 0.0, self.depth, solver, times=times, kinetic=kinetic)
        self.stats = solution.stats
        x = self._layers(self.after, self.depth, solution.state.to(dtype), scope)
        return replace(solution, state=self.final_norm(x))

    def _layers(self, layers: Any, t: float, x: Tensor, scope: Scope) -> Tensor:
        saves_memory = gradient_mode(self.solver) != "backprop"
        for layer in layers:
            inputs = x.new_full((), t), x, with_noise(scope, layer, x, self.dropout * self.training)
            x = x + (
                checkpoint(layer, *inputs, use_reentrant=False) if saves_memory else layer(*inputs)
            )
        return x

    def check_trainable(self, solver: Solver) -> None:
        steps = step_count(solver, self.depth)
        if self.basis == "piecewise" and not solver.adaptive and steps < self.weight_sets:
            raise UsageError(
                f"Training with steps={steps} would leave some of the {self.weight_sets} "
                f"weight_sets unused. Take at least {self.weight_sets} steps, or call eval()."
            )

    def _check_tokens(self, name: str, x: Tensor) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            got = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise UsageError(f"{name} must be a float tensor, not {got}. Embed token ids first.")
        if x.ndim != 3 or x.shape[-1] != self.dim:
            raise UsageError(
                f"{name} must have shape (batch, tokens, dim={self.dim}), not {tuple(x.shape)}."
            )

    def extra_repr(self) -> str:
        return f"depth={self.depth}, solver={self.solver}"


@functools.cache
def _natively(solver: Solver) -> Solver:
    return solver.replace(backend="native")


def _check_scope(x: Tensor, scope: Scope) -> None:
    keys = x.shape[1] + (scope.cache.length if scope.cache is not None else 0)
    if scope.keep is not None and scope.keep.shape != (x.shape[0], keys):
        raise UsageError(
            f"attention_mask has shape {tuple(scope.keep.shape)}, but x needs "
            f"(batch, tokens) = {(x.shape[0], keys)}."
        )
    if scope.context is not None and scope.context.shape[0] != x.shape[0]:
        raise UsageError(
            f"The context has a batch of {scope.context.shape[0]}, but x has {x.shape[0]}."
        )


def _check_without_skip(solver: Solver, depth: int) -> None:
    why = "The sas and sas-p blocks have no skip, so their field holds a -X that"
    if solver.method == "leapfrog" or solver.gradient == "adjoint":
        raise UsageError(
            f"{why} explodes under leapfrog and the adjoint. "
            "For little memory, use another method with gradient='checkpoint'."
        )
    longest = METHODS[solver.method].stable_step
    if not solver.adaptive and depth / step_count(solver, depth) > longest:
        message = (
            f"{why} diverges when a step of {solver.method} is longer than {longest:g}. Take at "
            f"least {-(-depth // longest):g} steps; gradient='checkpoint' keeps memory low."
        )
        if solver.method == "euler":
            raise UsageError(message)
        warnings.warn(message, stacklevel=4)
