"""Making mazes. A square is # for a wall or . for floor, with S and E for the two ends."""

import random
import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

WALL, FLOOR, START, END = SQUARES = "#.SE"
PATH = "o"


def random_maze(
    size: int, rng: random.Random, winding: bool = False, far: bool = False
) -> tuple[list[str], list[str]]:
    """The rows of a maze with one way between any two rooms, and with that from S to E marked.

    It has many short dead ends, or if `winding` a few long corridors. With `far`, S is as far from
    E as any room.
    """
    rooms = [row * size + column for row in range(1, size, 2) for column in range(1, size, 2)]
    squares = [WALL] * size**2
    doors: dict[int, list[int]] = {room: [] for room in rooms}
    regions = {room: [room] for room in rooms}
    pairs = [
        (room, room + step) for room in rooms for step in (2, 2 * size) if room + step in doors
    ]
    pairs.sort(key=lambda _: rng.random())
    for one, other in _depth_first(pairs) if winding else pairs:  # Kruskal's spanning tree
        small, large = sorted((regions[one], regions[other]), key=len)
        if small is not large:
            large += small
            regions |= dict.fromkeys(small, large)
            doors[one].append(other)
            doors[other].append(one)
            squares[one] = squares[(one + other) // 2] = squares[other] = FLOOR

    start, end = sorted(rooms, key=lambda _: rng.random())[:2]
    towards_end, reached = {end: end}, [end]
    for room in reached:
        beyond = [other for other in doors[room] if other not in towards_end]
        towards_end |= dict.fromkeys(beyond, room)
        reached += beyond
    start = reached[-1] if far else start
    marked, room = squares[:], start
    while room != end:
        marked[room] = marked[(room + towards_end[room]) // 2] = PATH
        room = towards_end[room]
    for grid in (squares, marked):
        grid[start], grid[end] = START, END
    return _rows(squares, size), _rows(marked, size)


def _rows(squares: list[str], size: int) -> list[str]:
    text = "".join(squares)
    return [text[first : first + size] for first in range(0, len(text), size)]


def _depth_first(pairs: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The doors of a walk that goes on to a new room while it can, and otherwise turns back."""
    beside = defaultdict(list)
    for one, other in pairs:
        beside[one].append(other)
        beside[other].append(one)
    way, visited = [pairs[0][0]], {pairs[0][0]}
    while way:
        if new := [room for room in beside[way[-1]] if room not in visited]:
            yield way[-1], new[0]
            way.append(new[0])
            visited.add(new[0])
        else:
            way.pop()


def fingerprint(maze: list[str]) -> int:
    """A number for the walls alone, which turning or mirroring them does not change."""
    squares = "".join(maze).encode()
    if len(maze) == 5:  # where all walls are alike in that way
        return zlib.crc32(squares)
    walls = np.frombuffer(squares, np.uint8).reshape(len(maze), -1) == ord(WALL)
    views = [side[::a, ::b] for side in (walls, walls.T) for a in (1, -1) for b in (1, -1)]
    return zlib.crc32(min(view.tobytes() for view in views))
