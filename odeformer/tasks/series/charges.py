"""Simulated charged bodies, after the setting of Satorras, Hoogeboom and Welling (2021)."""

import numpy as np
import pandas as pd

VECTORS = [["x", "y", "z"], ["vx", "vy", "vz"]]
RATES = dict(zip(*VECTORS, strict=True))
_STEP, _STRONGEST = 1e-3, 100.0  # of the simulation, and each part of a body's acceleration
_STEPS_IN_READING = 100


def charged_bodies(
    systems: int, bodies: int, readings: int, seed: int, start: int = 31
) -> pd.DataFrame:
    """A row for each system, time and body. Masses are 1 and charges ±1, and readings 0.1 apart.

    The first is that of number `start`, when the bodies have had time to find each other.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, bodies, systems)) * (bodies / 5) ** (1 / 3)
    v = rng.normal(size=x.shape)
    v *= 0.5 / np.linalg.norm(v, axis=0)
    charges = rng.choice([-1.0, 1.0], (bodies, systems))
    one, other = np.triu_indices(bodies, 1)
    # Each pair pushes its first body, and its second the other way.
    pushes = np.eye(bodies)[:, one] - np.eye(bodies)[:, other]
    products, states = charges[one] * charges[other], []
    for step in range((start + readings - 1) * _STEPS_IN_READING + 1):
        if step % _STEPS_IN_READING == 0:
            states.append(np.concatenate([x, v]))
        gaps = x[:, one] - x[:, other]
        squares = (gaps * gaps).sum(0)
        forces = pushes @ (gaps * (products / (squares * np.sqrt(squares))))
        v = v + _STEP * forces.clip(-_STRONGEST, _STRONGEST)
        x = x + _STEP * v

    times = np.round(np.arange(readings) * _STEP * _STEPS_IN_READING, 6)
    index = pd.MultiIndex.from_product(
        [range(systems), times, range(bodies)], names=["id", "t", "body"]
    )
    values = np.stack(states[start:]).transpose(3, 0, 2, 1).reshape(-1, 6)
    table = pd.DataFrame(values, index, [*VECTORS[0], *VECTORS[1]]).reset_index()
    return table.assign(charge=charges[table["body"], table["id"]])
