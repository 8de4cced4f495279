import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import odeformer as of
from odeformer.diagnostics.memory import peak_bytes
from odeformer.errors import UsageError
from odeformer.tasks.problems.notation import ctc
from odeformer.tasks.problems.notation.layouts import Free
from odeformer.tasks.problems.notation.symbols import Notation

numbers = st.text("0123456789", min_size=1, max_size=6)


def fitted(rows):
    notation = Notation.of(list(zip(*rows, strict=True)), (False, False), None)
    pairs = [(notation.board(a, ""), notation.board(b, "", answer=True)) for a, b in rows]
    notation = notation.fitted(pairs)
    return notation, notation.layouts(pairs), pairs


@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=5))
def test_every_layout_gives_back_the_targets_that_it_was_fitted_to(terms):
    rows = [(f"{a}+{b}", str(int(a) + int(b))) for a, b in terms]
    notation, layouts, pairs = fitted(rows)
    assert {layout.name for layout in layouts} == {"cells", "free", "ends"}
    for layout, (row, (board, wanted)) in itertools.product(layouts, zip(rows, pairs, strict=True)):
        own = replace(notation, layout=layout)
        cells = own.target_ids(wanted, own.encoded(board, "").size, "")
        assert own.written(own.symbols(cells), row[0]) == row[1]


def test_ends_puts_digits_of_the_same_weight_into_one_cell():
    notation, (layout, *_), pairs = fitted([("123+45", "168"), ("9+9", "18")])
    own = replace(notation, layout=layout)
    encoded = own.encoded(pairs[0][0], "")
    tracks = ["".join(own.inputs[n] or " " for n in track) for track in encoded.ids.T]
    assert tracks == ["123 ", "321 ", "++++", "45  ", "54  "]
    assert [own.outputs[n] for n in own.target_ids(pairs[0][1], encoded.size, "")] == [*"861", ""]
    with pytest.raises(UsageError, match="has 3 parts, and training saw at most 2"):
        own.encoded([list("1+2+3")], "The input")


def test_the_free_loss_sums_over_every_alignment():
    logits, real = torch.randn(1, 4, 3, dtype=torch.double), torch.ones(1, 4, dtype=torch.bool)
    chances, total = logits[0].softmax(-1), 0
    for path in itertools.product(range(3), repeat=4):
        said = [symbol for symbol, _ in itertools.groupby(path) if symbol]
        cells = Free.answer(torch.eye(3)[list(path)][None], real)
        assert cells[0].tolist() == said + [0] * (4 - len(said))
        total += chances[range(4), path].prod() * (said == [2, 2])
    (loss,) = Free.losses(logits, torch.tensor([[2, 2, 0, 0]]), real)
    assert float(loss) == pytest.approx(-np.log(float(total)))


def test_the_free_loss_of_long_rows_is_torchs_with_its_gradient(monkeypatch):
    logits = torch.randn(3, 30, 4, dtype=torch.double, requires_grad=True)
    real = torch.arange(30) < torch.tensor([[30], [21], [9]])
    targets = torch.randint(1, 4, (3, 30)) * (torch.arange(30) < torch.tensor([[12], [7], [1]]))
    found = []
    for most in (2**22, 0):
        monkeypatch.setattr(ctc, "_MOST_AT_ONCE", most)
        losses = Free.losses(logits, targets, real)
        found.append((losses, *torch.autograd.grad(losses.sum(), logits)))
    torch.testing.assert_close(*found)


def test_the_free_loss_of_a_long_row_needs_no_table_of_cells_by_symbols():
    logits, targets = torch.randn(1, 3000, 3), torch.arange(3000)[None] % 2 + 1
    targets[:, 1500:] = 0
    losses = partial(Free.losses, logits, targets, targets >= 0)
    assert peak_bytes(losses, torch.device("cpu")) < 3000 * 1500


def test_the_free_loss_needs_no_kernel_on_a_device_such_as_apples():
    class OnDevice(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert function is not torch.nn.functional.ctc_loss
            result = super().__torch_function__(function, types, args, kwargs)
            return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result

    parts = torch.randn(1, 4, 3), torch.tensor([[2, 1, 0, 0]]), torch.ones(1, 4, dtype=torch.bool)
    assert Free.losses(*(part.as_subclass(OnDevice) for part in parts)) == Free.losses(*parts)


def test_a_layout_that_cannot_hold_the_data_is_refused_with_one_that_can(tmp_path):
    (tmp_path / "a.csv").write_text("input,target\nab/ba,ba/ab\naa/bb,bb/aa\nab/bb,aa/ba\n")
    with pytest.raises(UsageError, match="Give --model.layout cells"):
        of.Reasoning(**of.Puzzles(tmp_path / "a.csv").describe(), layout="free")
