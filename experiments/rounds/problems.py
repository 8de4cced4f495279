"""Generated problems, each with a size. A maker gives an input and a target."""

import itertools
import random
from typing import Any

from odeformer.data.maze_grids import random_maze

Pair = tuple[Any, Any]


def _number(digits: int, rng: random.Random) -> int:
    return rng.randrange(10 ** (digits - 1), 10**digits)


def sums(size: int, rng: random.Random) -> Pair:
    """One number has `size` digits, and the other at most as many."""
    a, b = rng.sample([_number(size, rng), _number(rng.randint(1, size), rng)], 2)
    return f"{a}+{b}", str(a + b)


def carries(size: int, rng: random.Random) -> Pair:
    """Sums in which the last digits decide whether a carry runs all the way."""
    a = _number(size, rng)
    b = 10**size - a - rng.randrange(2)
    return f"{a}+{b}", str(a + b)


def parity(size: int, rng: random.Random) -> Pair:
    """Whether the count of ones so far is odd."""
    bits = rng.choices((0, 1), k=size)
    return "".join(map(str, bits)), "".join(str(n % 2) for n in itertools.accumulate(bits))


def sorting(size: int, rng: random.Random) -> Pair:
    letters = rng.choices("abcdefghij", k=size)
    return "".join(letters), "".join(sorted(letters))


def mazes(size: int, rng: random.Random) -> Pair:
    """As `--data Mazes` makes them, with many short dead ends."""
    return _texts(*random_maze(size, rng))


def winding(size: int, rng: random.Random) -> Pair:
    """Mazes from a depth-first search, whose ways are far longer."""
    return _texts(*random_maze(size, rng, winding=True))


def _texts(*grids: Any) -> Any:
    return tuple("/".join(map("".join, grid)) for grid in grids)


def colouring(size: int, rng: random.Random) -> Pair:
    """A graph of mean degree 4, drawn to fit three hidden colours."""
    colours, chance = rng.choices("012", k=size), 6 / (size - 1)
    pairs = itertools.combinations(range(size), 2)
    edges = [[a, b] for a, b in pairs if colours[a] != colours[b] and rng.random() < chance]
    return {"nodes": size, "edges": edges}, colours


def is_colouring(graph: dict[str, Any], colours: list[str]) -> bool:
    return all(colours[a] != colours[b] for a, b in graph["edges"])
