"""Generated problems, each with a size. A maker gives an input and a target."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.sparse.csgraph import shortest_path

from odeformer.tasks.problems.data.maze_grids import random_maze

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


# The defaults were fixed before any of the following was tried.


def products(size: int, rng: random.Random) -> Pair:
    """Of two numbers that each have at most so many digits."""
    a, b = _number(size, rng), _number(rng.randint(1, size), rng)
    return f"{a}*{b}", str(a * b)


def filling(size: int, rng: random.Random) -> Pair:
    """Marking all the floor that can be reached from S, among random walls."""
    floor = np.reshape([rng.random() < 0.62 for _ in range(size**2)], (size, size))
    start = rng.randrange(size), rng.randrange(size)
    floor[start] = True
    regions, _ = ndimage.label(floor)
    grid = np.where(floor, ".", "#")
    filled = np.where(regions == regions[start], "o", grid)
    grid[start] = filled[start] = "S"
    return _texts(grid, filled)


def _edges(size: int, degree: float, rng: random.Random) -> list[list[int]]:
    pairs = itertools.combinations(range(size), 2)
    return [list(pair) for pair in pairs if rng.random() < degree / (size - 1)]


def distances(size: int, rng: random.Random) -> Pair:
    """Whether each node's distance from S is even or odd, or - if there is no way."""
    edges, joined = _edges(size, 2.5, rng), np.zeros((size, size))
    for a, b in edges:
        joined[a, b] = 1
    lengths = shortest_path(joined, directed=False, indices=0)
    target = ["-" if np.isinf(length) else str(int(length) % 2) for length in lengths]
    return {"input": ["S"] + ["."] * (size - 1), "edges": edges}, target


def independent(size: int, rng: random.Random) -> Pair:
    """A set of nodes without an edge between them, to which none can be added."""
    edges, chosen = _edges(size, 4, rng), ["0"] * size
    for node in rng.sample(range(size), size):
        if all(chosen[sum(edge) - node] == "0" for edge in edges if node in edge):
            chosen[node] = "1"
    return {"nodes": size, "edges": edges}, chosen


def is_independent(graph: dict[str, Any], chosen: list[str]) -> bool:
    members = {node for node, symbol in enumerate(chosen) if symbol == "1"}
    touching = [edge for edge in graph["edges"] if members.intersection(edge)]
    covered = members.union(*touching)
    return len(covered) == len(chosen) and not any(members.issuperset(edge) for edge in touching)


def _completions(cells: list[int], size: int, rng: random.Random) -> Iterator[list[int]]:
    """The Latin squares that agree with the cells, in which 0 is a blank."""
    left = {
        n: set(range(1, size + 1)) - {*cells[n % size :: size], *cells[n - n % size :][:size]}
        for n, symbol in enumerate(cells)
        if not symbol
    }
    if not left:
        yield cells
        return
    n = min(left, key=lambda n: len(left[n]))
    for symbol in rng.sample(sorted(left[n]), len(left[n])):
        yield from _completions([*cells[:n], symbol, *cells[n + 1 :]], size, rng)


def latin(size: int, rng: random.Random) -> Pair:
    """Completing a Latin square. No clue can be left out without a second solution."""
    solution = next(_completions([0] * size**2, size, rng))
    puzzle = solution[:]
    for n in rng.sample(range(size**2), size**2):
        puzzle[n] = 0
        if len(list(itertools.islice(_completions(puzzle, size, rng), 2))) > 1:
            puzzle[n] = solution[n]
    return "".join(map(str, puzzle)), "".join(map(str, solution))


def _with_a_wrong_clue(size: int, rng: random.Random, clashing: bool) -> Pair:
    while True:
        puzzle, solution = latin(size, rng)
        n, symbol = rng.randrange(size**2), str(rng.randint(1, size))
        clashes = symbol in puzzle[n % size :: size] + puzzle[n - n % size :][:size]
        if puzzle[n] == "0" and symbol != solution[n] and clashes == clashing:
            return puzzle[:n] + symbol + puzzle[n + 1 :], None


def clashing_clues(size: int, rng: random.Random) -> Pair:
    """A Latin square without a solution: one clue stands twice in a row or a column."""
    return _with_a_wrong_clue(size, rng, clashing=True)


def dead_ends(size: int, rng: random.Random) -> Pair:
    """A Latin square without a solution, though no two of its clues clash."""
    return _with_a_wrong_clue(size, rng, clashing=False)
