"""Making Sudokus, and the game's symmetries. A grid is 81 digits, with 0 for a blank."""

import random

import numpy as np

_GROUPS = [(n // 9, 9 + n % 9, 18 + n // 27 * 3 + n % 9 // 3) for n in range(81)]
_ANY = 0b1111111110  # a set of digits has bit d for the digit d
_DIGITS = [[d for d in range(1, 10) if bits >> d & 1] for bits in range(1024)]
_COUNTS = [len(digits) for digits in _DIGITS]


def random_solution(rng: random.Random) -> list[int]:
    grid = [0] * 81
    _fill(grid, list(range(81)), [0] * 27, rng)
    return grid


def dug(solution: list[int], clues: int, rng: random.Random) -> list[int]:
    """A puzzle with that one solution. It has more clues only if it can spare none of them."""
    puzzle, used = list(solution), [_ANY] * 27
    blanks: list[int] = []
    for cell in sorted(range(81), key=lambda _: rng.random()):
        if 81 - len(blanks) <= clues:
            break
        a, b, c = _GROUPS[cell]
        bit = 1 << solution[cell]
        without = _toggled(used, cell, bit)
        others = _DIGITS[_ANY & ~(without[a] | without[b] | without[c] | bit)]
        if not any(_fill([0] * 81, blanks[:], _toggled(without, cell, 1 << d)) for d in others):
            puzzle[cell], used = 0, without
            blanks.append(cell)
    return puzzle


def _toggled(used: list[int], cell: int, bit: int) -> list[int]:
    used = used[:]
    for group in _GROUPS[cell]:
        used[group] ^= bit
    return used


def _fill(
    grid: list[int], blanks: list[int], used: list[int], rng: random.Random | None = None
) -> bool:
    """Whether the blanks can be filled, given each group's digits. The tightest cell goes first."""
    if not blanks:
        return True
    fewest, best, choices = 10, 0, 0
    for n, cell in enumerate(blanks):
        a, b, c = _GROUPS[cell]
        free = _ANY & ~(used[a] | used[b] | used[c])
        if _COUNTS[free] < fewest:
            fewest, best, choices = _COUNTS[free], n, free
            if fewest < 2:
                break
    cell, rest = blanks[best], blanks[:best] + blanks[best + 1 :]
    digits = _DIGITS[choices]
    for digit in digits if rng is None else sorted(digits, key=lambda _: rng.random()):
        grid[cell] = digit
        if _fill(grid, rest, _toggled(used, cell, 1 << digit), rng):
            return True
    return False


def transformed(pairs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each (puzzle, solution) of (count, 2, 81) under a random symmetry of the game."""
    count = len(pairs)

    def lines() -> np.ndarray:
        """The bands in any order, and the lines within each."""
        bands, within = rng.random((count, 3, 1)).argsort(1), rng.random((count, 3, 3)).argsort(2)
        return (3 * bands + within).reshape(count, 9)

    cells = 9 * lines()[:, :, None] + lines()[:, None, :]
    cells = np.where(rng.random((count, 1, 1)) < 0.5, cells, cells.swapaxes(1, 2))
    moved = np.take_along_axis(pairs, cells.reshape(count, 1, 81), 2)
    names = np.pad(1 + rng.random((count, 9)).argsort(1), ((0, 0), (1, 0)))
    return np.take_along_axis(names[:, None], moved, 2)


def fingerprints(solutions: np.ndarray) -> np.ndarray:
    """A number for each solved grid that no symmetry changes, and that two seldom share.

    Two rows define a permutation of the digits, and the lengths of its cycles survive every
    symmetry. They are hashed in sums, which forget the order of rows, bands and axes.
    """
    grids = solutions.reshape(-1, 9, 9).astype(np.int8) - 1
    same_band = np.arange(9)[:, None] // 3 == np.arange(9) // 3
    total = np.zeros(len(grids), np.uint64)
    for rows in (grids, grids.swapaxes(1, 2)):
        step = np.take_along_axis(rows[:, None], rows.argsort(2)[:, :, None], 3)  # (n, 9, 9, digit)
        power, cycles = step, same_band.astype(np.int64)
        for _ in range(3):  # the fixed points of the powers 2 to 4 tell the lengths apart
            power = np.take_along_axis(step, power, 3)
            cycles = 10 * cycles + (power == np.arange(9)).sum(3)
        each_row = _mixed(_mixed(cycles.astype(np.uint64)).sum(2))
        total += _mixed(_mixed(each_row.reshape(-1, 3, 3).sum(2)).sum(1))
    return _mixed(total)


def _mixed(values: np.ndarray) -> np.ndarray:
    for _ in range(2):
        values = (values ^ values >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return values ^ values >> np.uint64(31)
