"""Greedy generation: with the cache against without it, and against transformers.

    python -m experiments.generation [cache] [larger] [NAME ...]

`larger` runs only if named. It times the cache on more prompts and at a greater width.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import odeformer as of
from experiments.measure import device_name, interleaved
from experiments.tables import Row, publish, read_rows

HERE, ROUNDS = Path(__file__).parent, 3
NAMES = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SIZES = {"cache": [(160, 1)], "larger": [(160, 4), (384, 1)]}  # (width, batch); 160 is the default


def against_no_cache(dim: int, batch: int, device: str) -> Row:
    torch.manual_seed(0)
    classic = {"activation": "gelu", "zero_init": False, "rotary": None, "convolution": None}
    task = of.LanguageModeling(65, 256, dim=dim, heads=dim // 32, tied_head=True, **classic)
    model = task.model.eval().to(device)
    generate = partial(model.generate, torch.randint(65, (batch, 1)), 256, temperature=0)
    works = {on: partial(generate, cache=on) for on in (True, False)}
    seconds = interleaved(works, ROUNDS)
    row = _machine(device) | {"dim": dim, "batch": batch}
    row |= {"cached_s": np.median(seconds[True]), "uncached_s": np.median(seconds[False])}
    return row | {"speedup": np.median(seconds[False] / seconds[True])}


def against_transformers(name: str, device: str, compiled: bool, rounds: int) -> list[Row]:
    """128 tokens after prompts of 16, with no token that stops either side."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    ours = of.from_pretrained(name).to(device)
    ours.tokenizer = None
    if compiled:
        ours.compile()
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    theirs.generation_config = GenerationConfig(do_sample=False)
    rows = []
    for batch in 1, 8:
        ids = torch.randint(100, 9000, (batch, 16), generator=torch.Generator().manual_seed(0))
        ids, texts = ids.to(device), {}
        works = {
            "ours": partial(ours.generate, ids, temperature=0),
            "theirs": partial(theirs.generate, ids, attention_mask=torch.ones_like(ids)),
        }
        first = 128 if compiled else 4  # to warm up; a graph serves one size of cache
        keeping = {k: partial(_keep, texts, k, work, first) for k, work in works.items()}
        seconds = interleaved(keeping, rounds)
        row = _machine(device) | {"model": name, "compiled": compiled}
        row |= {"batch": batch, "rounds": rounds}
        row |= {f"{side}_s": np.median(each) for side, each in seconds.items()}
        row["share"] = np.median(seconds["ours"] / seconds["theirs"])
        rows.append(row | {"same_tokens": torch.equal(texts["ours"], texts["theirs"])})
    return rows


def _keep(texts: dict[str, Any], side: str, generate: Callable[..., Any], first: int) -> None:
    texts[side] = generate(max_new_tokens=128 if side in texts else first)


def _machine(device: str) -> Row:
    return {"device": device_name(device), "threads": torch.get_num_threads()}


def _replace(table: str, rows: list[Row], *key: str) -> None:
    """A new row takes the place of the same case on the same machine."""
    everything = [*read_rows(HERE / table), *rows]
    kept = {tuple(str(row[k]) for k in ("device", "threads", *key)): row for row in everything}
    publish(HERE / table, list(kept.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["cache", *NAMES])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true", help="our step, for the named models")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="for the named models")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for case in arguments.cases:
        if case in SIZES:
            rows = [against_no_cache(*size, arguments.device) for size in SIZES[case]]
            _replace("results.csv", rows, "dim", "batch")
        else:
            rows = against_transformers(case, arguments.device, arguments.compile, arguments.rounds)
            _replace("pretrained.csv", rows, "model", "compiled", "batch")


if __name__ == "__main__":
    main()
