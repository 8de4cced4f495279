"""Following chains of references: do more rounds reach longer chains?

    python -m experiments.looped.chains looped

A line such as `A3 B7 CA DB EC` gives three names a digit, and each later name refers to an earlier
one. At each reference the model must say the digit at the end of its chain, 1 to 8 references away.
"""

import argparse
import random
import string
import time
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

import odeformer as of
from experiments.tables import Row, read_rows, write_rows

SYMBOLS = string.digits + string.ascii_uppercase + "+-"
CHAINS, LONGEST, BATCH = 3, 8, 16
SIZE = {"dim": 48, "heads": 2}
ORDINARY = {"block": "sequential", "time_conditioning": False, "depth": 3, "weight_sets": 3}
CONTENDERS = {"looped": {"rounds": 6, "depth": 2}, "ordinary": ORDINARY}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def line(longest: int, draws: random.Random) -> list[tuple[int, int, int]]:
    """For each token its id, its answer or -1, and the length of its chain."""
    names = draws.sample(range(10, len(SYMBOLS)), CHAINS * (longest + 1))
    turns = draws.sample(range(CHAINS), len(names), counts=[longest + 1] * CHAINS)
    digits = draws.sample(range(10), CHAINS)
    latest, lengths, tokens = list(digits), [0] * CHAINS, []
    for name, chain in zip(names, turns, strict=True):
        answer = digits[chain] if lengths[chain] else -1
        tokens += [(name, -1, 0), (latest[chain], answer, lengths[chain])]
        latest[chain] = name
        lengths[chain] += 1
    return tokens


def lines(count: int, longest: int, draws: random.Random) -> tuple[torch.Tensor, ...]:
    return torch.tensor([line(longest, draws) for _ in range(count)]).unbind(-1)


def train(name: str, updates: int, lr: float) -> tuple[torch.nn.Module, float]:
    draws = random.Random(0)
    # The lines grow over the first half. From long ones alone, the looped model learned nothing.
    longest = [min(LONGEST, 2 + 2 * (LONGEST - 1) * n // updates) for n in range(updates)]
    batches = [lines(BATCH, draws.randint(2, most), draws)[:2] for most in longest]
    torch.manual_seed(0)
    task = of.LanguageModeling(len(SYMBOLS), 64, **SIZE, **CONTENDERS[name], lr=lr)
    start = time.process_time()
    trainer = lightning.Trainer(max_steps=updates, accelerator="cpu", **QUIET)
    trainer.fit(task, DataLoader(batches, None))
    return task.model.eval(), time.process_time() - start


@torch.no_grad()
def scores(model: torch.nn.Module, seed: int, **how: float) -> list[Row]:
    """The share of right answers by the chain's length, and the mean rounds that they took."""
    ids, answers, lengths = lines(200, LONGEST, random.Random(seed))
    states, rounds = model.read(ids, None, model.rounds_for(**how))
    right = model.head(states, model.embedding).argmax(-1) == answers
    figures = {"accuracy": right, "rounds": rounds} if how.get("settle") else {"accuracy": right}
    return [
        {"figure": figure, **how}
        | {str(n): values[lengths == n].float().mean().item() for n in range(1, LONGEST + 1)}
        for figure, values in figures.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("--updates", type=int, default=2500)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--trial", action="store_true", help="score validation lines alone")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model, seconds = train(arguments.contender, arguments.updates, arguments.lr)
    ways = [{}]
    if arguments.contender == "looped" and not arguments.trial:
        ways = [*[{"rounds": n} for n in (1, 2, 3, 4, 6, 12, 32)], {"rounds": 32, "settle": 0.1}]
    key = {"contender": arguments.contender, "updates": arguments.updates, "lr": arguments.lr}
    key |= {"parameters": sum(w.numel() for w in model.parameters()), "seconds": round(seconds)}
    seed, table = (1, "chain_trials.csv") if arguments.trial else (2, "chains.csv")
    path = Path(__file__).with_name(table)
    write_rows(
        path, read_rows(path) + [key | r for how in ways for r in scores(model, seed, **how)]
    )


if __name__ == "__main__":
    main()
