"""Score a run on the test table of Sudoku-Extreme or Maze-Hard, for `benchmarks.csv`.

python -m experiments.rounds.benchmarks RUN test.csv --rounds 1024
"""

import argparse
import csv
import time
from pathlib import Path

import odeformer as of
from experiments.tables import publish, read_rows

SIDE = 30


def is_shortest_way(maze: str, output: str, target: str) -> bool:
    """Whether it marks floor alone, as much as the target does, and that joins S to G."""
    if output.replace("o", " ") != maze or output.count("o") != target.count("o"):
        return False
    reached = [divmod(maze.index("S"), SIDE)]
    marked = {divmod(n, SIDE) for n, symbol in enumerate(output) if symbol in "oG"}
    for row, column in reached:
        beside = {(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)}
        reached += beside & marked
        marked -= beside
    return divmod(maze.index("G"), SIDE) in reached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--rounds", type=int, default=1024)
    arguments = parser.parse_args()
    with arguments.table.open(newline="", encoding="utf-8") as file:
        problems, targets = zip(*list(csv.reader(file))[1:], strict=True)
    model, start = of.load(arguments.run), time.process_time()
    pairs = list(zip(model.answers(problems, arguments.rounds), targets, strict=True))
    cases = {
        "exact": [one.output == target for one, target in pairs],
        "sure": [not one.unsure for one, _ in pairs],
        "sure_and_not_exact": [not one.unsure and one.output != target for one, target in pairs],
    }
    if is_maze := len(problems[0]) == SIDE**2:
        cases["shortest"] = [is_shortest_way(one.input, one.output, way) for one, way in pairs]
    row = {"benchmark": "Maze-Hard" if is_maze else "Sudoku-Extreme", "most": str(arguments.rounds)}
    path = Path(__file__).with_name("benchmarks.csv")
    others = [old for old in read_rows(path) if not row.items() <= old.items()]
    figures = {name: 100 * sum(own) / len(own) for name, own in cases.items()}
    figures["rounds"] = sum(one.rounds for one, _ in pairs) / len(pairs)
    figures |= {"count": len(pairs), "seconds": round(time.process_time() - start)}
    figures["parameters"] = sum(weight.numel() for weight in model.parameters())
    publish(path, [*others, row | figures])


if __name__ == "__main__":
    main()
