"""Learn a problem from small examples with `odeformer fit`, then score it on larger ones.

    python -m experiments.rounds.sizes sums mazes --seeds 0 1 2

Each result replaces its row in `sizes.csv`. With `--trial="FLAGS"`, other examples are scored, and
the rows go to `size_trials.csv`.
"""

import argparse
import csv
import json
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import odeformer as of
from experiments.rounds import problems
from experiments.run import odeformer
from experiments.tables import Row, read_rows, write_rows

ROWS = 10_000


class Study(NamedTuple):
    """`tests` has the name of a maker, a size and a count of examples."""

    trained: Sequence[int]
    tests: list[tuple[str, int, int]]
    check: Callable[[Any, Any], bool] | None = None
    flags: str = ""


def _at(name: str, counts: dict[int, int]) -> list[tuple[str, int, int]]:
    return [(name, size, count) for size, count in counts.items()]


_SUMS = _at("sums", {12: 500, 100: 300, 1000: 30}) + _at("carries", {6: 200, 12: 200, 100: 30})
_LATIN = [(maker, 6, 100) for maker in ("latin", "clashing_clues", "dead_ends")]
_SEARCHED = "--model.answers searched --model.reach all --data.grid [6,6]"
STUDIES = {
    "sums": Study(range(1, 13), _SUMS),
    "mazes": Study([11], _at("mazes", {11: 100, 21: 100, 41: 50})),
    "colouring": Study([24], _at("colouring", {24: 200, 100: 100}), problems.is_colouring),
    "latin": Study([6], _LATIN, flags=_SEARCHED),
    "latin_halved": Study([6], _LATIN, flags=f"{_SEARCHED} --trainer.max_steps 1500"),
    "parity": Study([32], _at("parity", {32: 1000, 500: 50})),
    "sorting": Study(range(8, 25), _at("sorting", {8: 300, 16: 300, 24: 300, 48: 50})),
    "products": Study(range(1, 7), _at("products", {2: 200, 6: 200})),
    "filling": Study([10], _at("filling", {10: 100, 40: 30})),
    "distances": Study([16], _at("distances", {16: 200, 200: 50})),
    "independent": Study([16], _at("independent", {16: 200, 200: 20}), problems.is_independent),
}


def examples(name: str, sizes: Sequence[int], count: int, part: str) -> list[problems.Pair]:
    rng = random.Random(f"{name} {part} {list(sizes)}")
    return [getattr(problems, name)(rng.choice(sizes), rng) for _ in range(count)]


def data_flags(name: str, folder: Path) -> list[object]:
    """It writes the file that they name."""
    folder.mkdir(parents=True, exist_ok=True)
    if name == "mazes":
        return ["--data", "Mazes", "--data.size", *STUDIES[name].trained]
    pairs = examples(STUDIES[name].tests[0][0], STUDIES[name].trained, ROWS, "train")
    if isinstance(pairs[0][0], dict):
        path = folder / "graphs.jsonl"
        lines = [json.dumps(graph | {"target": target}) for graph, target in pairs]
        path.write_text("\n".join(lines), encoding="utf-8")
        many = ["--model.answers", "many"] if STUDIES[name].check else []
        return ["--data", "Graphs", "--data.path", path, *many]
    with (folder / "table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("input", "target"), *pairs])
    return ["--data", "Puzzles", "--data.path", folder / "table.csv"]


def scores(model: Any, pairs: list[problems.Pair], check: Any, told: bool) -> Row:
    """In percent. `told` says whether the model may ask the checker."""
    start = time.process_time()
    answers = model.answers([given for given, _ in pairs], check=check if told else None)
    right = [
        check(given, answer.output) if check else answer.output == target
        for (given, target), answer in zip(pairs, answers, strict=True)
    ]
    found = Counter(zip([answer.verdict for answer in answers], right, strict=True))
    counts = {"right": sum(right)}
    for verdict in ("sure", "likely"):
        counts |= {
            f"{verdict}_right": found[verdict, True],
            f"{verdict}_wrong": found[verdict, False],
        }
    return {name: round(100 * count / len(pairs), 1) for name, count in counts.items()} | {
        "rounds": round(sum(answer.rounds for answer in answers) / len(pairs), 1),
        "answering_seconds": round(time.process_time() - start),
    }


def measure(name: str, seed: int, trial: str | None, runs: Path) -> list[Row]:
    folder = runs / re.sub(r"\W+", "-", f"{name} {seed} {trial or ''}").strip("-")
    run, clock, study = folder / "run", folder / "seconds", STUDIES[name]
    if not clock.exists():
        flags = [
            *data_flags(name, folder),
            *f"{study.flags} {trial or ''}".split(),
            "--seed_everything",
            seed,
        ]
        start = time.process_time()
        odeformer("fit", "--model", "Reasoning", *flags, "--out", run, "--overwrite")
        clock.write_text(str(round(time.process_time() - start)))
    model = of.load(run)
    facts = {"layout": model.config.layout, "reach": model.config.reach}
    facts["training_seconds"] = clock.read_text()
    rows = []
    for maker, size, count in study.tests:
        count = count if trial is None else max(4, count // 4)
        pairs = examples(maker, [size], count, "test" if trial is None else "validation")
        for told in (False, True) if study.check else (False,):
            tested = {"tested_on": maker, "size": size, "count": count, "checker": told}
            rows.append(facts | tested | scores(model, pairs, study.check, told))
            print(*rows[-1].values(), flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=STUDIES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--trial", help="flags to try")
    parser.add_argument("--runs", type=Path, default=Path("runs/sizes"))
    arguments = parser.parse_args()
    trial = arguments.trial
    table = Path(__file__).with_name("sizes.csv" if trial is None else "size_trials.csv")
    for name in arguments.problems:
        for seed in arguments.seeds:
            key = {"problem": name, "seed": str(seed)} | ({} if trial is None else {"trial": trial})
            rows = [key | row for row in measure(name, seed, trial, arguments.runs)]
            others = [row for row in read_rows(table) if not key.items() <= row.items()]
            write_rows(table, others + rows)


if __name__ == "__main__":
    main()
