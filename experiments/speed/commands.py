"""Each command's processor time and peak memory, against those of another copy of odeformer.

    git worktree add ../before COMMIT
    python -m experiments.speed.commands ../before

The inputs are generated. Each command runs in a new process on one thread, so its time includes
its start.
"""

import argparse
import os
import random
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from experiments.tables import Row, publish

ROOT = Path(__file__).parents[2]
FEW_UPDATES, MANY_UPDATES = 2, 102
TASKS = {
    "pictures": "ImageClassification --data ImageFolder --data.path ../pictures",
    "language": "LanguageModeling --data TextCorpus --data.path ../texts.txt",
    "masked": "MaskedLanguageModeling --data TextCorpus --data.path ../texts.txt",
    "labels": "TextClassification --data LabelledText --data.path ../labels.csv",
    "pairs": "Translation --data ParallelText --data.path ../pairs --data.batch_size 32",
    "sudoku": "Reasoning --data Sudoku --model.test_rounds 8",
    "mazes": "Reasoning --data Mazes --model.test_rounds 8",
}
USES = {
    "help": "--help",
    "fit --help": "fit --help",
    "predict a picture": "predict pictures ../pictures/0/0.png",
    "predict 1,000 pictures": "predict pictures ../pictures",
    "embed 1,000 pictures": "embed pictures ../pictures --out a.npy --overwrite",
    "predict a text": "predict labels 'ab cd'",
    "predict 5,000 texts": "predict labels --table ../labels.csv --out a.csv --overwrite",
    "embed 5,000 texts": "embed language --file ../lines.txt --out a.npy --overwrite",
    "generate 20 tokens": "generate language --max_new_tokens 20",
    "generate 8 × 1,000 tokens": "generate language --max_new_tokens 1000" + " --prompt ab" * 8,
    "translate a text": "translate pairs 'ab cd'",
    "translate 200 texts": "translate pairs --file ../pairs/test.src",
}
SOLVE = """
import torch, odeformer as of
net = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))
solver, x = of.Solver("rk4", steps=20, gradient={gradient!r}), torch.randn({batch}, 2)
for _ in range({calls}):
    of.solve(lambda t, x: net(x), x, 0, 1, solver, params=net.parameters()).state.sum().backward()
"""


def write_inputs(folder: Path) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(2, 7))) for _ in range(3000)]
    odds = [1 / rank for rank in range(1, len(words) + 1)]
    lengths = [1 + int(draw.gammavariate(3, 5)) for _ in range(5000)]
    texts = [" ".join(draw.choices(words, odds, k=length)) for length in lengths]
    (folder / "texts.txt").write_text("\n".join(texts))
    (folder / "lines.txt").write_text("\n".join(text[:60] for text in texts))
    rows = [f"{text},{len(text) % 3}" for text in texts]
    (folder / "labels.csv").write_text("\n".join(["text,label", *rows]))
    (folder / "pairs").mkdir()
    for part, lines in {"train": texts[232:], "valid": texts[200:232], "test": texts[:200]}.items():
        for side in ("src", "tgt"):
            (folder / "pairs" / f"{part}.{side}").write_text("\n".join(lines))
    for n in range(1000):
        (place := folder / "pictures" / str(n % 4)).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(n).integers(256, size=(40, 48, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(place / f"{n}.png")


def cases() -> Iterator[tuple[str, list[str]]]:
    """Each with its arguments for Python. A run is trained before it is used."""
    command = ["-m", "odeformer"]
    for task, flags in TASKS.items():
        for updates in (FEW_UPDATES, MANY_UPDATES):
            fit = f"fit --model {flags} --trainer.max_steps {updates} --out {task} --overwrite"
            yield f"fit {task}, {updates} updates", [*command, *shlex.split(fit)]
        yield f"test {task}", [*command, "test", task]
    for name, words in USES.items():
        yield name, [*command, *shlex.split(words)]
    for gradient in ("backprop", "adjoint"):
        for batch, calls in (16, 200), (4096, 20):
            code = SOLVE.format(gradient=gradient, batch=batch, calls=calls)
            yield f"of.solve of {batch} points, {gradient}, {calls} times", ["-c", code]


def measured(arguments: list[str], package: Path, folder: Path) -> tuple[float, float]:
    """Seconds and megabytes."""
    settings = {"PYTHONPATH": str(package), "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(folder)}
    settings |= {"CUDA_VISIBLE_DEVICES": "", "RAYON_NUM_THREADS": "1"}
    with (folder / "log.txt").open("w") as log:
        words, env = [sys.executable, *arguments], os.environ | settings
        process = subprocess.Popen(words, cwd=folder, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError((folder / "log.txt").read_text())
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path, help="a folder that holds the other odeformer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("commands.csv"))
    options = parser.parse_args()
    packages, rows = {"before": options.before.resolve(), "now": ROOT}, []
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        for side in packages:
            Path(scratch, side).mkdir()
        for name, arguments in cases():
            found: dict[str, list[tuple[float, float]]] = {side: [] for side in packages}
            for side in options.rounds * list(packages):
                found[side].append(measured(arguments, packages[side], Path(scratch, side)))
            row: Row = {"case": name}
            row |= {f"{side}_s": median(s for s, _ in found[side]) for side in packages}
            row |= {f"{side}_mb": median(mb for _, mb in found[side]) for side in packages}
            rows.append(row | {"ratio": row["now_s"] / row["before_s"]})
            print(f"{name}: {row['before_s']:.1f} s, now {row['now_s']:.1f}", file=sys.stderr)
    from experiments.measure import device_name  # only now: a child's peak starts at its parent's

    publish(options.out, [row | {"device": device_name("cpu")} for row in rows])


if __name__ == "__main__":
    main()
