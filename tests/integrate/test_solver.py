import dataclasses
import pickle

import pytest

import odeformer as of


def test_settings_that_only_some_methods_use_stay_none_until_given():
    assert dataclasses.asdict(of.Solver()) == {
        "method": "euler",
        "steps": None,
        "rtol": None,
        "atol": None,
        "per_sample": False,
        "min_step": None,
        "resolution": None,
        "max_nfe": 10_000,
        "gradient": "backprop",
        "checkpoints": None,
        "backend": "auto",
    }


def test_it_is_frozen_and_only_the_method_is_positional():
    solver = of.Solver("rk4", steps=4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        solver.steps = 5
    with pytest.raises(TypeError):
        of.Solver("rk4", 4)
    assert pickle.loads(pickle.dumps(solver)) == solver


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("fehlberg2", {}, "Choose one of: euler, midpoint"),
        ("rk4", {"rtol": 1e-3}, "rk4 cannot use rtol.*takes: steps"),
        ("dopri5", {"steps": 4}, "dopri5 cannot use steps.*rtol, atol"),
        ("euler", {"resolution": 0.5}, "leapfrog"),
        ("euler", {"gradient": "reversible"}, "leapfrog"),
        ("leapfrog", {"gradient": "backsolve"}, "backprop, checkpoint, adjoint, reversible"),
        ("dopri5", {"backend": "native"}, "torchdiffeq, torchdyn"),
        ("rk4", {"backend": "torchdyn"}, "native, torchdiffeq"),
        ("euler", {"step_size": 0.1}, "Unknown solver setting 'step_size'.*steps"),
        ("euler", {"steps": 0}, "whole number"),
        ("euler", {"steps": 2.5}, "whole number"),
        ("dopri5", {"atol": float("nan")}, "above 0"),
        ("euler", {"checkpoints": 4}, "gradient is 'backprop'. Set gradient='checkpoint'"),
        ("leapfrog", {"checkpoints": 4, "gradient": "reversible"}, "leave checkpoints out"),
        ("euler", {"checkpoints": 0, "gradient": "checkpoint"}, "checkpoints must be a whole"),
        ("euler", {"checkpoints": 2.5, "gradient": "checkpoint"}, "checkpoints must be a whole"),
        ("euler", {"checkpoints": True, "gradient": "checkpoint"}, "checkpoints must be a whole"),
        ("rk4", {"per_sample": True}, "rk4 cannot use per_sample.*bosh3"),
        ("bosh3", {"per_sample": 1}, "True or False"),
        ("bosh3", {"per_sample": True, "gradient": "backsolve"}, "Use 'adjoint'"),
        ("bosh3", {"min_step": 0.0}, "above 0"),
        ("tsit5", {"min_step": 0.1}, "per_sample=True"),
        ("leapfrog", {"resolution": 0.001}, "power of two"),
    ],
)
def test_a_wrong_setting_is_refused_with_what_is_valid(method, settings, message):
    with pytest.raises(ValueError, match=message):
        of.Solver(method, **settings)


def test_a_new_method_drops_only_the_settings_that_it_cannot_use():
    solver = of.Solver("rk4", steps=4, gradient="backsolve", max_nfe=99)
    assert solver.replace(method="dopri5") == of.Solver("dopri5", gradient="backsolve", max_nfe=99)
    assert solver.replace(method="leapfrog") == of.Solver("leapfrog", steps=4, max_nfe=99)
    each = of.Solver("bosh3", per_sample=True, min_step=0.1)
    assert each.replace(method="dopri5").per_sample
    assert each.replace(method="rk4") == of.Solver("rk4")
    with pytest.raises(ValueError, match="cannot use steps"):
        solver.replace(method="dopri5", steps=4)


def test_checkpoints_outlast_a_new_method_but_not_a_mode_that_keeps_none():
    solver = of.Solver("rk4", gradient="checkpoint", checkpoints=4)
    assert solver.replace(method="dopri5").checkpoints == 4
    assert solver.replace(gradient="adjoint").checkpoints == 4
    assert solver.replace(gradient="backsolve") == of.Solver("rk4", gradient="backsolve")
