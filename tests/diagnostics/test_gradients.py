import pytest
import torch
from helpers import MODES, gap, shaken

import odeformer as of
from odeformer.diagnostics.gradients import gradient_error
from odeformer.diagnostics.memory import peak_bytes


@pytest.fixture
def problem():
    model, x = shaken(of.ODETransformer(16, 2, 4, dropout=0.1), 0.2), torch.randn(4, 16, 16)
    return model, lambda: model(x).sin().mean()


def test_rows_hold_the_error_against_backprop_through_the_same_steps(problem):
    model, loss = problem
    rows = of.check_gradients(model, loss, MODES.values())
    assert [row["gradient"] for row in rows] == list(MODES)
    counts = [(row["nfe"], row["nfe_backward"]) for row in rows]
    assert counts == [(4, 0), (8, 8), (8, 16), (16, 16), (4, 4)]
    assert all(rows[n]["relative_error"] < 1e-5 for n in (0, 1, 2, 4))
    state, grads = torch.get_rng_state(), []
    for gradient in ("backsolve", "backprop"):
        torch.set_rng_state(state)
        model.solver = of.Solver("rk4", gradient=gradient)
        grads.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss(), [*model.parameters()])])
        )
    assert rows[3]["relative_error"] == pytest.approx(gap(*grads))
    assert rows[3]["cosine"] == pytest.approx(float(torch.cosine_similarity(*grads, 0)), abs=1e-5)


def test_the_module_its_gradients_and_the_random_state_stay_as_they_were(problem):
    model, loss = problem
    loss().backward()
    grads, state = [p.grad.clone() for p in model.parameters()], torch.get_rng_state()
    with torch.no_grad():
        of.check_gradients(model, loss, MODES.values())
    assert gap([p.grad for p in model.parameters()], grads) == 0
    assert torch.equal(state, torch.get_rng_state())
    assert (model.solver, model.stats) == (of.Solver(), of.Stats(4, 0))


def test_the_watchs_measure_is_the_same_and_keeps_memory_flat_in_steps(problem):
    model, loss = problem
    peaks = []
    for steps in (12, 48):
        model.solver = of.Solver(steps=steps, gradient="backsolve")
        (row,) = of.check_gradients(model, loss, [model.solver])
        assert gradient_error(model, loss) == pytest.approx(row["relative_error"], rel=1e-4)
        peaks.append(peak_bytes(lambda: gradient_error(model, loss), torch.device("cpu")))
    assert peaks[1] < 1.1 * peaks[0]
