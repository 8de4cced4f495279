"""torch's private interface still does what `odeformer/internals.py` takes it to do.

If one of these fails after an upgrade of torch, mend that function, or lower the bound on torch.
"""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from odeformer import internals


def test_no_other_file_names_a_private_part_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|\.ops\.\w+\._|\._(forward|backward)_\w*hooks")
    files = Path(internals.__file__).parent.rglob("*.py")
    assert [f.name for f in files if private.search(f.read_text("utf-8"))] == ["internals.py"]


def test_transforms_and_counters_are_noticed():
    seen = []

    def look(x):
        seen.append((internals.intercepted(), internals.transforming(), internals.batching()))
        return x.sum()

    x = torch.ones(2)
    look(x)
    with FlopCounterMode(display=False):
        look(x)
    with forward_ad.dual_level():
        look(x)
    torch.func.grad(look)(x)
    torch.func.vmap(torch.func.grad(look))(x)
    assert [sum(row) for row in seen] == [0, 1, 2, 2, 3]


def test_exporting_is_told_from_compiling():
    class Marked(nn.Module):
        def forward(self, x):
            return x + int(internals.exporting())

    x = torch.zeros(1)
    exported = [torch.export.export(Marked(), (x,), strict=s).module() for s in (False, True)]
    compiled = torch.compile(Marked(), backend="eager", fullgraph=True)
    assert [int(model(x)) for model in (Marked(), compiled, *exported)] == [0, 0, 1, 1]


def test_a_callback_runs_when_its_backward_pass_ends():
    x, events = torch.ones(1, requires_grad=True), []

    def hook(_):
        events.append(internals.backward_pass_id())
        internals.after_backward_pass(lambda: events.append(float(x.grad)))

    for _ in range(2):
        y = 3 * x
        y.register_hook(hook)
        y.backward()
    assert events[1::2] == [3, 6]
    assert events[0] != events[2]


def test_both_kinds_of_checkpoint_are_noticed():
    x, outside, seen = torch.ones(1, requires_grad=True), internals.recomputation_marks(), []

    def look(x):
        seen.append(internals.recomputation_marks() != outside)
        return x.sin()

    look(x)
    for reentrant in (False, True):
        checkpoint(look, x, use_reentrant=reentrant)
    assert seen == [False, True, True]


def test_a_copy_with_other_weights_leaves_the_module_alone():
    module, x = nn.Sequential(nn.Linear(2, 2, bias=False)), torch.randn(2)
    wanted = module(x)
    assert torch.equal(internals.copy_with_weights(module, {"0.weight": torch.eye(2)})(x), x)
    assert torch.equal(module(x), wanted)


def test_muted_hooks_do_not_run_and_come_back():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda grad: 2 * grad)
    with internals.hooks_muted([x]):
        assert torch.autograd.grad(3 * x, x)[0] == 3
    assert torch.autograd.grad(3 * x, x)[0] == 6


def test_the_tables_hold_all_that_a_call_depends_on():
    module, x = nn.Sequential(nn.BatchNorm1d(2)), torch.randn(3, 2)
    wanted = module.eval()(x)
    tables = [(table, dict(table)) for part in module.modules() for table in internals.tables(part)]
    assert not internals.has_hooks(module)
    module.register_forward_hook(lambda *_: 0, with_kwargs=True)
    module.register_forward_pre_hook(lambda _, args: 2 * args[0])
    assert internals.has_hooks(module)
    module[0].weight, module[0].running_mean = nn.Parameter(torch.zeros(2)), torch.ones(2)
    module.train().append(nn.Tanh())
    for table, entries in tables:
        table.clear()
        table.update(entries)
    assert torch.equal(module(x), wanted)


def test_a_compiled_graph_runs_backwards_twice_and_can_assert():
    def checked(x):
        internals.assert_in_graph((x > 0).all(), "not positive")
        return x.sin().sin()

    run = internals.compile_reusable(checked, {"backend": "aot_eager", "fullgraph": True})
    x = torch.ones(2, requires_grad=True)
    y = run(x).sum()
    assert torch.equal(*(torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2)))
    with pytest.raises(RuntimeError, match="not positive"):
        run(-x)


def test_a_node_is_known_by_when_it_was_made():
    x = torch.ones(1, requires_grad=True)
    before, count, after = 2 * x, internals.nodes_made(), 3 * x
    assert [internals.made_since(each, count) for each in (x, before, after)] == [0, 0, 1]


def test_torchdiffeq_has_the_tableau_of_bogacki_and_shampine():
    times, rows, weights, errors = internals.torchdiffeq_tableau("bosh3")
    assert times.tolist() == [1 / 2, 3 / 4, 1]
    assert [*rows[-1].tolist(), 0] == weights.tolist() == [2 / 9, 1 / 3, 4 / 9, 0]
    assert errors[-1] == -1 / 8
    assert sum(internals.torchdiffeq_midpoint("dopri5")) == pytest.approx(1 / 2)


def test_a_random_operator_is_known_and_can_take_a_generator():
    aten, x = torch.ops.aten, torch.ones(50)
    attention = aten._scaled_dot_product_flash_attention_for_cpu.default
    assert internals.draws(aten.rand.default, ([2],), {})
    assert not internals.draws(aten.neg.default, (x,), {})
    assert not internals.draws(attention, (x, x, x), {})
    for operator, args in (aten.rand.default, [[2]]), (aten.native_dropout.default, [x, 0.5, True]):
        seeded = internals.with_generator(operator)
        first, second = (seeded(*args, generator=torch.Generator().manual_seed(1)) for _ in "12")
        assert torch.equal(first[0], second[0])


def test_a_change_in_place_is_counted():
    x = torch.ones(2)
    before = internals.version(x)
    assert internals.version(x.neg_()) == before + 1
    with torch.inference_mode():
        assert not internals.counts_changes(torch.ones(2))
