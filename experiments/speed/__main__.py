"""Time and memory against other transformers, at the same number of layers or evaluations.

python -m experiments.speed
python -m experiments.speed --device cuda --bf16 --compile
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch

from experiments.measure import Work, device_name, in_new_process, interleaved, peak_megabytes
from experiments.speed.contenders import (
    CONTENDERS,
    IN_BF16,
    SWITCHED,
    Shape,
    torchs_switch,
    useful_flops,
)
from experiments.tables import Row, publish, read_rows, write_rows
from odeformer.transformer.products import linear

SHAPES = {
    "tiny": Shape(2, 8, 32, 2),
    "base": Shape(16, 64, 192, 3),
    "shakespeare": Shape(12, 64, 160, 5, steps=4),
    "sudoku": Shape(16, 81, 72, 3, steps=4),
    "vit-s": Shape(128, 197, 384, 6),
    "gpt2-small": Shape(8, 1024, 768, 12),
}
_GPU_ONLY = ("vit-s", "gpt2-small")
_MAIN = [
    "timm",
    "parallel, backprop",
    "parallel, reversible",
    "tasks, backprop",
    "tasks, reversible",
]


def usual_contenders(shape: str, options: argparse.Namespace) -> list[str]:
    if shape not in ("tiny", "base") or options.compile:
        return _MAIN
    others = ["parallel, checkpoint", "parallel, adjoint", "tasks, adjoint", "sas-p, backprop"]
    others += ["encoder, checkpointed", "glue, odeint", "glue, odeint_adjoint"]
    return _MAIN + others + ([SWITCHED, *IN_BF16] if options.device == "cpu" else [])


def passes(name: str, shape: Shape, options: argparse.Namespace) -> tuple[Work, Work]:
    """A training step without the optimiser, and inference."""
    torch.manual_seed(0)
    model = CONTENDERS[name](shape).to(options.device)
    if options.compile:
        model.compile()
    x = torch.randn(shape.batch, shape.tokens, shape.dim, device=options.device)
    autocast = partial(
        torch.autocast, options.device, torch.bfloat16, options.bf16 or name in IN_BF16
    )

    def train() -> None:
        model.train().zero_grad()
        with autocast():
            y = model(x.detach().requires_grad_())
        y.square().mean().backward()

    def infer() -> None:
        with torch.no_grad(), autocast():
            model.eval()(x)

    if name == SWITCHED:
        return torchs_switch()(train), torchs_switch()(infer)
    return train, infer


def training_memory(name: str, shape: Shape, options: argparse.Namespace) -> float:
    """What the weights and a training step add to the peak of a process that has run a tiny one."""
    torch.set_num_threads(options.threads)
    passes(name, SHAPES["tiny"], options)[0]()
    before = peak_megabytes(options.device)
    passes(name, shape, options)[0]()
    return peak_megabytes(options.device) - before


def compare(shape: Shape, names: list[str], options: argparse.Namespace) -> list[Row]:
    side, dtype = 1024 if options.device == "cpu" else 8192, options.bf16 and torch.bfloat16
    square = torch.randn(side, side, device=options.device, dtype=dtype or None)
    works: dict[object, Work] = {"torch": lambda: square @ square.T}
    works["ours"] = lambda: linear(square, square)
    for name in names:
        works[name, "train"], works[name, "infer"] = passes(name, shape, options)
    seconds = interleaved(works, options.rounds)
    rates = {f"{k}_gflops": 2e-9 * side**3 / seconds[k].min() for k in ("torch", "ours")}
    machine = 1e9 * max(rates.values())  # at a bare product
    rows = []
    for name in names:
        row: Row = {"contender": name}
        for kind in ("train", "infer"):
            ratios = seconds[name, kind] / seconds["encoder", kind]
            low, middle, high = np.percentile(ratios, [25, 50, 75])
            row[f"{kind}_ms"] = 1000 * np.median(seconds[name, kind])
            row |= {f"{kind}_ratio": middle, f"{kind}_q1": low, f"{kind}_q3": high}
        row["matmul_share"] = useful_flops(name, shape) / (row["train_ms"] / 1000) / machine
        if shape != SHAPES["tiny"] and not options.no_memory:
            row["train_mb"] = in_new_process(training_memory, name, shape, options)
        rows.append(row | rates)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bf16", action="store_true", help="under autocast")
    parser.add_argument("--compile", action="store_true", help="compile every contender")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="beside the encoder")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--no_memory", action="store_true", help="measure time alone")
    parser.add_argument("--out", type=Path, help="by default a CSV file beside this script")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    usual = [name for name in SHAPES if options.device != "cpu" or name not in _GPU_ONLY]
    stem = options.device + "-bf16" * options.bf16 + "-compiled" * options.compile
    out, shapes = options.out or Path(__file__).with_name(f"{stem}.csv"), options.shapes or usual
    rows = [row for row in read_rows(out) if row["shape"] not in shapes]
    for name in shapes:
        names = options.only or usual_contenders(name, options)
        found = compare(SHAPES[name], list(dict.fromkeys(["encoder", *names])), options)
        rows += [{"shape": name, **row, "device": device_name(options.device)} for row in found]
        write_rows(out, rows)  # an interrupted run keeps the shapes so far
    publish(out, rows)


if __name__ == "__main__":
    main()
