"""Every use of torch's private interface, and torchdiffeq's.

If one of them moves, tests/test_internals.py fails, or for `fully_shard` test_devices.py.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_GRAPHS = 64  # all blocks and steps share one compiled function, and torch's limit is 8


def transforming() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is at work."""
    if torch.compiler.is_compiling():
        return False
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


def batching() -> bool:
    """Whether one of those transforms is `vmap`."""
    stack = torch._C._functorch.get_interpreter_stack() if transforming() else None
    return any(level.key().name == "Vmap" for level in stack or ())


def batched(tensor: Tensor) -> bool:
    """Whether `vmap` maps over it."""
    return transforming() and torch._C._functorch.is_batchedtensor(tensor)


def traced() -> bool:
    """Whether a compiler or a transform looks on, which should see autograd's own operators."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or transforming()


class Interceptor(TorchDispatchMode):
    """A dispatch mode under which all code takes its usual path, compiled or not."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def intercepted() -> bool:
    """Whether a compiler, a transform or a counter of operators looks on."""
    if traced():
        return True
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return not all(isinstance(mode, Interceptor) for mode in modes)


def exporting() -> bool:
    """torch 2.11's `is_exporting()` is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def only_compiling() -> bool:
    """Whether `torch.compile` looks on, for this process alone and under no transform."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    transformed = forward_mode or torch._C._are_functorch_transforms_active()
    return torch.compiler.is_compiling() and not exporting() and not transformed


def largest_value(tensor: Tensor) -> float:
    """Of a tensor without a gradient; under `vmap`, over the whole batch."""
    return float((torch.func.debug_unwrap(tensor) if transforming() else tensor).max())


def recomputation_marks() -> tuple[object, bool]:
    """Two things, of which one changes inside either kind of torch's `checkpoint`."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0], torch._C._is_fwd_grad_enabled()


def counts_changes(tensor: Tensor) -> bool:
    """Whether it has a `version` that can be read."""
    return not traced() and not tensor.is_inference()


def version(tensor: Tensor) -> int:
    """A count of its changes in place."""
    return tensor._version


def draws(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether that call takes numbers from the global generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    names = {argument.name: argument.default_value for argument in operator._schema.arguments}
    given = names | dict(zip(names, args, strict=False)) | dict(kwargs)
    return given.get("generator") is None and given.get("dropout_p") != 0


@cache
def with_generator(operator: Any) -> Callable[..., Any] | None:
    """The form of a random operator that also takes `generator=`, if it has one."""
    if operator is torch.ops.aten.native_dropout.default:  # what `F.dropout` runs on a GPU
        return _dropout_with_mask
    wanted = {(a.name, str(a.type)) for a in operator._schema.arguments if a.name != "generator"}
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        found = {(a.name, str(a.type)) for a in overload._schema.arguments}
        if found == wanted | {("generator", "Optional[Generator]")}:
            return overload
    return None


def _dropout_with_mask(x: Tensor, p: float, train: Any, generator: Any) -> tuple[Tensor, Tensor]:
    keep = 1 if train is False else 1 - p
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(keep, generator=generator)
    return x * mask / (keep or 1), mask


def leaves(tree: Any) -> list[Any]:
    """What its tuples, lists and dicts hold."""
    return torch.utils._pytree.tree_leaves(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, tree)


def is_plain_float32(tensor: Any) -> bool:
    """Whether it is a dense tensor on the CPU, of no subclass, and holds no batch of gradients."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype == torch.float32
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def softmax_backward(grad: Tensor, result: Tensor) -> Tensor:
    """Along the last axis, in one pass."""
    return torch._softmax_backward_data(grad, result, -1, result.dtype)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def break_graph(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def compile_reusable(function: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    """`torch.compile`, with a backward graph that can run twice, as `retain_graph` needs."""
    graph = torch.compile(function, **options)

    def run(*args: Any) -> Any:
        with (
            torch._dynamo.config.patch(recompile_limit=_GRAPHS),
            torch._functorch.config.patch(donated_buffer=False),
        ):
            result = graph(*args)
        node = (result if isinstance(result, Tensor) else result[0]).grad_fn
        if metadata := getattr(getattr(node, "_forward_cls", None), "metadata", None):
            metadata.bw_donated_idxs = []  # torch would take its None for reused memory
        return result

    return run


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def nodes_made() -> int:
    """How many nodes autograd has made in this thread."""
    return torch.autograd._get_sequence_nr()


def made_since(tensor: Tensor, count: int) -> bool:
    """Whether its node came after `nodes_made` gave that count."""
    return tensor.grad_fn is not None and count <= tensor.grad_fn._sequence_nr() < nodes_made()


def torchdiffeq_tableau(method: str) -> tuple[Tensor, list[Tensor], Tensor, Tensor]:
    """The times and rows of the stages after the first, and the weights of a step and its error."""
    from torchdiffeq._impl.odeint import SOLVERS

    return SOLVERS[method].tableau


def torchdiffeq_midpoint(method: str) -> list[float]:
    """The weights that give the state in the middle of a step."""
    from torchdiffeq._impl.odeint import SOLVERS

    return SOLVERS[method].mid.tolist()


def after_backward_pass(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextmanager
def hooks_muted(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Without what `register_hook` and `retain_grad` do to these tensors."""
    tables: list[Any] = [tensor._backward_hooks for tensor in tensors if tensor._backward_hooks]
    hooks = [dict(table) for table in tables]
    retained = [(tensor, tensor.grad) for tensor in tensors if tensor.retains_grad]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, entries in zip(tables, hooks, strict=True):
            table.update(entries)
        for tensor, grad in retained:
            tensor.grad = grad


def has_hooks(module: nn.Module) -> bool:
    """Whether a call runs more than the `forward` of its class."""
    shared = torch.nn.modules.module
    everywhere = shared._global_forward_hooks or shared._global_forward_pre_hooks
    return bool(everywhere) or bool(own_hooks(module))


def own_hooks(module: nn.Module) -> list[Any]:
    """Those that run in a call of this module alone, with a `forward` that was assigned to it."""
    assigned = [module.forward] if "forward" in module.__dict__ else []
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *assigned]


def tables(module: nn.Module) -> list[dict[Any, Any]]:
    """The dictionaries that decide what a call does: buffers, attributes, weights, parts, hooks."""
    return [
        module._buffers,
        vars(module),
        module._parameters,
        module._modules,
        module._forward_hooks,
        module._forward_hooks_with_kwargs,
        module._forward_pre_hooks,
        module._forward_pre_hooks_with_kwargs,
    ]


def named_weights(module: nn.Module) -> dict[str, Tensor]:
    """`named_parameters`, which in a replica of `nn.DataParallel` would be empty."""
    if not getattr(module, "_is_replica", False):
        return dict(module.named_parameters())
    return {
        f"{prefix}.{name}".lstrip("."): weight
        for prefix, part in module.named_modules()
        for name, weight in getattr(part, "_former_parameters", {}).items()
    }


def copy_with_weights(module: Any, weights: Mapping[str, Tensor], prefix: str = "") -> nn.Module:
    """A shallow copy of it and of its parts, with those tensors in place of the named weights."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    own = {*module._parameters, *getattr(module, "_former_parameters", ())}
    vars(copy).update({name: weights[prefix + name] for name in own if prefix + name in weights})
    vars(copy)["_modules"] = {
        name: part if part is None else copy_with_weights(part, weights, f"{prefix}{name}.")
        for name, part in module._modules.items()
    }
    return copy


def is_sharded(module: object) -> bool:
    """Whether `fully_shard` was applied to it, which gives it a new class."""
    return hasattr(type(module), "_get_fsdp_state")


def own_class(module: nn.Module) -> type[nn.Module]:
    """The class that it had before."""
    return type(module).__bases__[1] if is_sharded(module) else type(module)


def is_gathered(module: Any) -> bool:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return all(group is None or group.is_unsharded for group in groups)


def gathered_dtype(module: Any) -> torch.dtype | None:
    """That to which a sharded module's policy converts its weights, if any."""
    return module._get_fsdp_state()._mp_policy.param_dtype if is_sharded(module) else None


def in_sharded_call(module: Any) -> bool:
    return module._get_fsdp_state()._training_state.name == "FORWARD"


def enter_sharded_call(module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """What `fully_shard` does before a call."""
    with _uncast(module._get_fsdp_state()) as state:
        return state._pre_forward(module, inputs, {})[0]


def leave_sharded_call(module: Any, results: Sequence[Tensor]) -> None:
    """And after it. The hooks go on no view, where a change in place would drop them."""
    with _uncast(module._get_fsdp_state()) as state:
        state._post_forward(module, (), [x if x._base is None else x._base for x in results])


@contextmanager
def _uncast(state: Any) -> Iterator[Any]:
    """A solve's state stays in float32 or wider, whatever the weights are converted to."""
    policy = state._mp_policy
    state._mp_policy = replace(policy, cast_forward_inputs=False, output_dtype=None)
    try:
        yield state
    finally:
        state._mp_policy = policy


def hooks_without_sharding(module: nn.Module) -> dict[str, Any]:
    """By attribute, copies of its tables of hooks without those of `fully_shard`."""

    def own(hook: object) -> bool:
        return not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")

    names = ["_forward_pre_hooks", "_forward_hooks", "_state_dict_pre_hooks"]
    names += ["_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"]
    return {n: OrderedDict(e for e in getattr(module, n).items() if own(e[1])) for n in names}


@contextmanager
def without_sharding(module: nn.Module, weights: Mapping[Any, nn.Parameter]) -> Iterator[None]:
    """For a while it has its own class and hooks, and of `weights` the values for the keys."""
    kind, replaced = type(module), _make_plain(module, weights)
    try:
        yield
    finally:
        module.__class__ = kind
        vars(module).update(replaced)


def remove_sharding(module: nn.Module, weights: Mapping[Any, nn.Parameter]) -> None:
    """As `without_sharding`, but for good, so that it can be copied or sharded anew."""
    from torch.distributed._composable_state import _module_state_mapping

    _make_plain(module, weights)
    _module_state_mapping.pop(module, None)
    for name in list(vars(module)):
        if name.startswith(("__composable_api", "_is_fsdp", "_fsdp")):
            del vars(module)[name]


def _make_plain(module: nn.Module, weights: Mapping[Any, nn.Parameter]) -> dict[str, Any]:
    """Gives the attributes that it replaced."""
    tables = hooks_without_sharding(module)
    tables["_parameters"] = {name: weights.get(w, w) for name, w in module._parameters.items()}
    replaced = {name: getattr(module, name) for name in tables}
    module.__class__ = own_class(module)
    vars(module).update(tables)
    return replaced
