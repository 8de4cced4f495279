"""What several test files need."""

import io
import json
import random
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

import odeformer as of
from odeformer.cli.main import main

FIXED = ["euler", "midpoint", "heun2", "heun3", "rk4", "leapfrog"]
ADAPTIVE = ["adaptive_heun", "bosh3", "dopri5", "dopri8", "tsit5"]
BLOCKS = ["parallel", "sequential", "macaron", "sas", "sas-p"]
MODES = {
    "backprop": of.Solver("euler"),
    "checkpoint": of.Solver("midpoint", gradient="checkpoint"),
    "adjoint": of.Solver("heun2", gradient="adjoint", checkpoints=2),
    "backsolve": of.Solver("rk4", gradient="backsolve"),
    "reversible": of.Solver("leapfrog", gradient="reversible"),
}
TINY = ["--model.dim", 16, "--model.heads", 2, "--model.depth", 2]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "accelerator": "cpu"}


def shaken(module, size=0.1):
    """Weights far from their start, where zeros and ones would hide a fault."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(size * torch.randn_like(weight))
    return module


def gap(got, wanted):
    """The relative error of a tensor, or of a list of them as one vector."""
    if not isinstance(got, torch.Tensor):
        got, wanted = (torch.cat([t.flatten() for t in side]) for side in (got, wanted))
    got, wanted = got.detach().double(), wanted.detach().double()
    return float((got - wanted).norm() / wanted.norm())


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def attempt(*words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code or 0
    return Result(status, out.getvalue(), err.getvalue())


def command(*words):
    result = attempt(*words)
    assert result.status == 0, result.err
    return result


def refusal(*words):
    result = attempt(*words)
    assert result.status != 0
    assert "Traceback" not in result.err
    return result.err


def stripes(kind, seed, size=(16, 16)):
    """A noisy picture of stripes that run `across` or `down`."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(size[::-1])
    along = rows / size[1] if kind == "across" else columns / size[0]
    pixels = (
        128 + 100 * np.sin(2 * np.pi * (3 * along + rng.random())) + rng.normal(0, 5, rows.shape)
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_photos(folder, count=12):
    for kind in ("across", "down"):
        (folder / kind).mkdir(parents=True)
        for n in range(count):
            stripes(kind, n).save(folder / kind / f"{n}.png")
    return folder


WORDS = {"red": "rot", "dog": "hund", "big": "groß", "cat": "katze", "runs": "läuft", "old": "alt"}


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.sample(list(WORDS), rng.randint(2, 5))) for _ in range(count)]


def write_corpus(path):
    path.write_text("the quick brown fox jumps over the lazy dog\n" * 150, encoding="utf-8")
    return path


def write_table(path):
    rows = [f"{text},{'dog' if 'dog' in text else 'other'}" for text in sentences(200)]
    path.write_text("\n".join(["text,label", *rows]) + "\n", encoding="utf-8")
    return path


def write_pairs(folder, count=600):
    folder.mkdir()
    for seed, (part, size) in enumerate({"train": count, "valid": 20, "test": 20}.items()):
        source = sentences(size, seed)
        target = [" ".join(WORDS[word] for word in text.split()) for text in source]
        (folder / f"{part}.src").write_text("\n".join(source) + "\n", encoding="utf-8")
        (folder / f"{part}.tgt").write_text("\n".join(target) + "\n", encoding="utf-8")
    return folder


SOLUTION = "".join(
    str((3 * row + row // 3 + column) % 9 + 1) for row in range(9) for column in range(9)
)
