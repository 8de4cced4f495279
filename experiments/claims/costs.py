"""The time and memory of one update, with the contenders interleaved on the same random batch."""

import tempfile

import numpy as np
import torch

import odeformer as of
from experiments.claims.training import Contender
from experiments.measure import Work, interleaved
from experiments.tables import Row
from odeformer.diagnostics.memory import peak_bytes

ROUNDS = 41
SENTENCE = 20  # tokens, where the data has no context of its own


def measure(contenders: list[Contender]) -> list[Row]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    updates = {(one.part, one.name): _update(one, device) for one in contenders}
    seconds = interleaved(updates, ROUNDS)
    return [
        {
            "part": part,
            "contender": name,
            "update_ms": 1000 * float(np.median(seconds[part, name])),
            "update_mb": peak_bytes(update, device) / 1e6,
        }
        for (part, name), update in updates.items()
    ]


def _update(contender: Contender, device: torch.device) -> Work:
    with tempfile.TemporaryDirectory() as run:
        contender.fit(run, "--trainer.max_steps", 1, "--trainer.limit_val_batches", 1)
        model = of.load(run).to(device).train()
    data = contender.settings["data"]["init_args"]
    batch = model.export_signature().sample(data["batch_size"], data.get("context", SENTENCE))
    inputs = {name: value.to(device) for name, value in batch.items() if "mask" not in name}
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def update() -> None:
        model(**inputs).logsumexp(-1).mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    return update
