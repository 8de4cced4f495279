"""The methods on offer. A method knows no gradient mode and no transformer."""

from odeformer.integrate.methods.adaptive import Adaptive
from odeformer.integrate.methods.base import Method
from odeformer.integrate.methods.leapfrog import Coupled, Leapfrog
from odeformer.integrate.methods.runge_kutta import RungeKutta, Tableau

__all__ = ["METHODS", "Adaptive", "Method", "RungeKutta", "Tableau"]


def _runge_kutta(name: str, stable_step: float, tableau: Tableau) -> RungeKutta:
    """One that torchdiffeq has too, under that name."""
    return RungeKutta(
        tableau=tableau, stable_step=stable_step, name=name, backends=("native", "torchdiffeq")
    )


METHODS: dict[str, Method] = {
    "euler": _runge_kutta("euler", 2.0, Tableau(c=(0,), a=((),), b=(1,), dense=((1,),))),
    "midpoint": _runge_kutta("midpoint", 2.0, Tableau(c=(0, 1 / 2), a=((), (1 / 2,)), b=(0, 1))),
    "heun2": _runge_kutta("heun2", 2.0, Tableau(c=(0, 1), a=((), (1,)), b=(1 / 2, 1 / 2))),
    "heun3": _runge_kutta(
        "heun3",
        2.51,
        Tableau(c=(0, 1 / 3, 2 / 3), a=((), (1 / 3,), (0, 2 / 3)), b=(1 / 4, 0, 3 / 4)),
    ),
    "rk4": _runge_kutta(
        "rk4",
        2.78,
        Tableau(  # the 3/8 rule, which is what torchdiffeq calls rk4
            c=(0, 1 / 3, 2 / 3, 1),
            a=((), (1 / 3,), (-1 / 3, 1), (1, -1, 1)),
            b=(1 / 8, 3 / 8, 3 / 8, 1 / 8),
        ),
    ),
    "leapfrog": Leapfrog(),
    "coupled": Coupled(),
    "adaptive_heun": Adaptive(name="adaptive_heun", order=2, margin=2),
    "bosh3": Adaptive(name="bosh3", order=3, margin=4),
    "dopri5": Adaptive(name="dopri5", order=5, margin=4, backends=("torchdiffeq", "torchdyn")),
    "dopri8": Adaptive(name="dopri8", order=8, margin=1),
    "tsit5": Adaptive(name="tsit5", order=5, margin=8, backends=("torchdyn",)),
}
