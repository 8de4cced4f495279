"""Fold distilgpt2's four middle layers, or drop some of them, and distil each from the original.

    python -m experiments.folding.distilgpt2 input.txt

The last 4% of the text is held out: half for validation and half for the test. An interrupted run
goes on. Further flags go to `odeformer fit`.
"""

import argparse
import itertools
import json
from pathlib import Path

import odeformer as of
from experiments.run import odeformer
from experiments.tables import Row, read_rows, write_rows
from odeformer.files.safe import write_text
from odeformer.runs.folder import Folder
from odeformer.transformer.saving import read_config

HERE = Path(__file__).parent
NAME = "distilbert/distilgpt2"
STUDENTS = ("folded-2", "dropped-2", "folded-1", "dropped-1")  # by the middle layers' sets


def split(text: str, folder: Path) -> None:
    cuts = [round(len(text) * share) for share in (0, 0.96, 0.98, 1)]
    for part, (start, stop) in zip(
        ("train", "valid", "test"), itertools.pairwise(cuts), strict=True
    ):
        write_text(folder / f"{part}.txt", text[start:stop])


def perplexity(part: str, run: Path, text: Path, *flags: object) -> float:
    data = ["--data", "TextCorpus", "--data.path", text, "--data.context", 128]
    return json.loads(odeformer(part, run, "--json", *data, *flags))["perplexity"]


def at_other_steps(run: Path, text: Path) -> Row:
    depth = read_config(run)["settings"]["depth"]
    counts = {"half_the_steps": (depth + 1) // 2, "twice_the_steps": 2 * depth}
    return {name: perplexity("test", run, text, "--solver.steps", n) for name, n in counts.items()}


def with_layers(original: Path, kept: tuple[int, ...], out: Path) -> Path:
    model = of.load(original)
    layers = [model.encoder.blocks[n] for n in (0, *sorted(kept), 5)]
    shape = {"depth": len(layers), "weight_sets": len(layers)}
    model.encoder = of.ODETransformer(**model.encoder.config.settings() | shape)
    for block, layer in zip(model.encoder.blocks, layers, strict=True):
        block.load_state_dict(layer.state_dict())
    model.save_pretrained(out)
    return out


def shrink(student: str, original: Path, text: Path, out: Path) -> None:
    kind, sets = student.split("-")
    if kind == "folded":
        odeformer("convert", original, "--sandwich", 1, "--weight_sets", sets, "--out", out)
        return

    def score(kept: tuple[int, ...]) -> float:
        trial = with_layers(original, kept, out.with_name(f"{student}-trial"))
        return perplexity("validate", trial, text, "--trainer.limit_val_batches", 1)

    best = min(itertools.combinations((1, 2, 3, 4), int(sets)), key=score)
    print(f"{student} keeps the middle layers {best}")
    with_layers(original, best, out)


def distil(student: str, original: Path, text: Path, flags: list[str]) -> Row:
    start, run = original.with_name(student), original.with_name(f"{student}-distilled")
    if not (start / "model.safetensors").exists():
        shrink(student, original, text, start)
    recipe = ["--config", HERE / "distilgpt2.yaml", "--data.path", text, *flags]
    odeformer("fit", *recipe, "--init", start, "--teacher", original, "--out", run, "--resume")
    row = {"before": perplexity("test", start, text), "after": perplexity("test", run, text)}
    return (
        row
        | at_other_steps(run, text)
        | {"minutes": float(Folder(run).metrics()[-1]["seconds"]) / 60}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path)
    parser.add_argument("--only", nargs="+", choices=("original", *STUDENTS))
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the runs")
    arguments, flags = parser.parse_known_args()
    original, text = (arguments.runs / "folding" / name for name in ("original", "text"))
    split(arguments.text.read_text(encoding="utf-8"), text)
    if not (original / "model.safetensors").exists():
        odeformer("convert", NAME, "--out", original)
    for name in arguments.only or ("original", *STUDENTS):
        if name == "original":
            figures = {
                "before": perplexity("test", original, text),
                **at_other_steps(original, text),
            }
        else:
            figures = distil(name, original, text, flags)
        weights = sum(weight.numel() for weight in of.load(original.with_name(name)).parameters())
        rows = {row["model"]: row for row in read_rows(HERE / "distilgpt2.csv")}
        rows[name] = {"model": name, "parameters": weights, **figures}
        write_rows(HERE / "distilgpt2.csv", [rows[n] for n in ("original", *STUDENTS) if n in rows])


if __name__ == "__main__":
    main()
