"""A transformer whose depth is an ODE solve."""

import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from torch import Tensor, nn

from odeformer import checks, internals
from odeformer.errors import UsageError
from odeformer.integrate.field import Compiler
from odeformer.integrate.methods import METHODS
from odeformer.integrate.per_sample_plan import ends, has_rows
from odeformer.integrate.plan import Time, Times, as_array, one_time
from odeformer.integrate.sharding import Gathering
from odeformer.integrate.solution import Solution, Stats
from odeformer.integrate.solve import integrate
from odeformer.integrate.solver import Solver, as_solver, step_count
from odeformer.settings import keywords_of
from odeformer.transformer import torch_encoder
from odeformer.transformer.attention_weights import attention_along
from odeformer.transformer.binding import inner_block
from odeformer.transformer.blocks import BLOCKS, Block
from odeformer.transformer.call import Call
from odeformer.transformer.config import TransformerConfig
from odeformer.transformer.custom import CustomBlock
from odeformer.transformer.field import Field
from odeformer.transformer.hub import Shareable
from odeformer.transformer.parts import Parts

_LIVE = [declared.name for declared in fields(TransformerConfig) if "live" in declared.metadata]


def _from_config(name: str) -> Any:
    """An attribute that is the config's, so that what runs is what is saved."""

    def change(self: "ODETransformer", value: Any) -> None:
        self._change(name, value)

    return property(lambda self: getattr(self.config, name), change)


class ODETransformer(Shareable):
    """Solves dX/dt = F(x) + G(x, X) from t = 0 to `depth`. It has no embedding or head."""

    dim = _from_config("dim")
    depth = _from_config("depth")
    weight_sets = _from_config("weight_sets")
    basis = _from_config("basis")
    causal = _from_config("causal")
    cross_attention = _from_config("cross_attention")
    condition_dim = _from_config("condition_dim")
    dropout = _from_config("dropout")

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
        self.config = config = TransformerConfig(dim=dim, heads=heads, depth=depth, **settings)
        untimed, sandwich = replace(config, time_conditioning=False), config.sandwich
        self.before = nn.ModuleList(_block(untimed, n) for n in range(sandwich))
        self.blocks = nn.ModuleList(_block(config, sandwich + n) for n in range(config.weight_sets))
        self.after = nn.ModuleList(_block(untimed, -1) for _ in range(sandwich))
        self.final_norm: nn.Module = nn.Identity()  # only `from_torch` sets one
        if config.basis == "smooth":  # a blend of independent draws would shrink between the sets
            for other in self.blocks[1:]:
                other.load_state_dict(self.blocks[0].state_dict())
        self.solver = as_solver(solver)
        self.stats = Stats()
        self.compiler: Compiler | None = None

    @classmethod
    def from_config(
        cls, config: TransformerConfig, solver: Solver | Mapping[str, Any] | None = None
    ) -> "ODETransformer":
        return cls(**config.settings(), solver=solver)

    @classmethod
    def from_torch(cls, encoder: nn.TransformerEncoder, **settings: Any) -> "ODETransformer":
        """A copy of an encoder that gives the same outputs.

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
        self._solver = self.checked(as_solver(solver))

    def checked(self, solver: Solver | None) -> Solver:
        """That solver, if the block can bear it; for None, the transformer's own."""
        if solver is None:
            return self.solver
        solver = as_solver(solver)
        if not inner_block(self.blocks[0]).has_skip:
            _check_without_skip(solver, self.config.depth)
        return solver

    def compile(self, **options: Any) -> None:
        """Compile the field in place, with the options of `torch.compile`.

        This works under every solver, and a new step count compiles nothing again.
        """
        self.compiler = Compiler(options)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        *,
        until: Time | None = None,
        solver: Solver | None = None,
        **keywords: Any,
    ) -> Tensor:
        """Map tokens (batch, tokens, dim) to the same shape.

        Args:
            x: The tokens, at unit scale.
            attention_mask: (batch, tokens), true or 1 for a real token; or (batch, queries,
                keys), true where a query may look.
            context: (batch, context tokens, dim), for `cross_attention`.
            context_mask: (batch, context tokens), true or 1 for a real token.
            until: The time to integrate to in place of `depth`, at the same step size. It may
                be (batch,); a solver's `steps` then divide each sample's own interval.
            solver: For this call alone, so that threads with different ones may share the model.
            **keywords: `condition`, `positions`, `grid`, `edges` and `attention_bias`, and torch's
                `mask`, `src_key_padding_mask` and `is_causal`; for a block of your own, any.
        """
        call = Call(self.config, attention_mask, context, context_mask, keywords)
        parts, end = Parts(self, x, call, solver), self._end(until, x)
        solution = integrate(
            parts.problem, parts.before(x), 0.0, end, parts.solver, span=self.depth
        )
        self.stats = solution.stats
        return parts.after(solution.state)

    def solve(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        *,
        times: Times | None = None,
        kinetic: bool = False,
        until: Time | None = None,
        solver: Solver | None = None,
        **keywords: Any,
    ) -> Solution:
        """As the call, but the whole `Solution`. Its path lies inside any sandwich layers."""
        call = Call(self.config, attention_mask, context, context_mask, keywords)
        with Gathering() as gathering:  # `fully_shard` does this only around `forward`
            (x,) = gathering.take([self], (x,))
            parts, end = Parts(self, x, call, solver), self._end(until, x)
            solution = integrate(
                parts.problem,
                parts.before(x),
                0.0,
                end,
                parts.solver,
                times,
                kinetic,
                span=self.depth,
            )
            self.stats = solution.stats
            solution = replace(solution, state=parts.after(solution.state))
            gathering.note(solution.state, solution.path, solution.kinetic)
        return solution

    def attention_weights(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        *,
        times: Times | None = None,
        until: Time | None = None,
        solver: Solver | None = None,
        **keywords: Any,
    ) -> Tensor:
        """The self-attention along a solve, as (times, batch, heads, queries, keys).

        It takes the arguments of `solve`. `times` are by default 0, 1, … up to `depth` − 1, at
        which ordinary layers attend. For a time that is padding the weights are zero.
        """
        if callable(self.config.block) or self.config.block == "near":
            raise UsageError("attention_weights needs a built-in block that has attention.")
        call = Call(self.config, attention_mask, context, context_mask, keywords)
        parts, end = Parts(self, x, call, solver), self._end(until, x)
        times = list(range(self.depth)) if times is None else times
        solution = integrate(
            parts.problem, parts.before(x), 0.0, end, parts.solver, times, span=self.depth
        )
        self.stats = solution.stats
        assert solution.path is not None
        table, heads = as_array("times", times), self.config.heads
        return attention_along(parts.problem, table, solution.path, heads)

    def field(
        self,
        attention_mask: Tensor | None = None,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        **keywords: Any,
    ) -> nn.Module:
        """The module f(t, X), with the call's arguments, dropout and autocast bound for a solve."""
        call = Call(self.config, attention_mask, context, context_mask, keywords)
        return Field(self.blocks, call, self.config.dropout * self.training, self.compiler)

    def _end(self, until: Any, x: Tensor) -> Any:
        if until is not None and has_rows(until, x):
            if not internals.exporting():  # which the solve refuses
                checks.non_negative("until", ends("until", until, x).min(initial=0).item())
            return until
        end = one_time("until", self.depth if until is None else until)
        checks.non_negative("until", end)
        return end

    def _change(self, name: str, value: Any) -> None:
        config = replace(self.config, **{name: value}) if name in _LIVE else None
        skipless = not inner_block(self.blocks[0]).has_skip
        shaped = self.config.block in ("sas", "sas-p")  # whose first layer may have a value matrix
        if config is None or (shaped and _layered(config) != _layered(self.config)):
            raise UsageError(f"{name}={value!r} needs other weights. Build a new transformer.")
        if skipless:
            _check_without_skip(self.solver, config.depth)
        self.config = config

    def check_trainable(self, solver: Solver) -> None:
        steps = step_count(solver, self.depth)
        if self.basis == "piecewise" and not solver.adaptive and steps < self.weight_sets:
            raise UsageError(
                f"Training with steps={steps} would leave some of the {self.weight_sets} "
                f"weight_sets unused. Take at least {self.weight_sets} steps, or call eval()."
            )

    def extra_repr(self) -> str:
        return f"depth={self.depth}, solver={self.solver}"


def _layered(config: TransformerConfig) -> bool:
    """Whether each unit of depth has its own weights."""
    return config.weight_sets == config.depth and config.basis == "piecewise"


def _block(config: TransformerConfig, place: int) -> Block:
    if callable(config.block):
        return CustomBlock(config.block, config)
    checks.one_of("block", config.block, BLOCKS)
    return BLOCKS[config.block](config, place == 0 and _layered(config))


def _check_without_skip(solver: Solver, depth: int) -> None:
    why = (
        "The post-norm, sas, sas-p and bounded blocks have no skip, so their field holds a -X that"
    )
    method = METHODS[solver.method]
    longest = method.stable_step
    if solver.gradient == "backsolve" or not (method.adaptive or longest):
        named = "backsolve" if solver.gradient == "backsolve" else solver.method
        raise UsageError(
            f"{why} explodes under {named}. For little memory, use euler with "
            "gradient='adjoint' or 'checkpoint'."
        )
    if not method.adaptive and depth / step_count(solver, depth) > longest:
        message = (
            f"{why} diverges when a step of {solver.method} is longer than {longest:g}. Take at "
            f"least {-(-depth // longest):g} steps; gradient='checkpoint' keeps memory low."
        )
        if solver.method == "euler":
            raise UsageError(message)
        warnings.warn(message, stacklevel=4)
