"""What a release made of the stopped runs, when resumed on one fixed batch.

    PYTHONPATH=<a checkout of that release> python on_one_batch.py <formats, such as 1234>

Later loaders draw other batches, so only then can a resumed run be compared with the release's.
"""

import io
import json
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import lightning
import torch

from odeformer.cli.main import main

HERE = Path(__file__).resolve().parent


def one_batch():
    def fixed(task, batch, _):
        if not task.trainer.training:
            return batch
        torch.manual_seed(task.trainer.global_step)
        return task.trainer.datamodule.part("val").batch([0, 0])

    return patch.object(lightning.LightningModule, "on_before_batch_transfer", fixed)


def resumed(run):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copytree(HERE / "inputs", "inputs")
        shutil.copytree(run, "run")
        with one_batch():
            assert not main(["fit", "--out", "run", "--resume"])
        with redirect_stdout(io.StringIO()) as out:
            assert not main(["validate", "run", "--json"])
        weights = torch.load("run/checkpoint.ckpt")["state_dict"].values()
    return {
        "resumed": {"loss": json.loads(out.getvalue())["loss"]},
        "weights": sum(float(weight.abs().sum()) for weight in weights),
    }


if __name__ == "__main__":
    file = HERE / "on_one_batch.json"
    found = json.loads(file.read_text())
    for run in sorted(HERE.glob(f"[{sys.argv[1]}]/*/")):
        found[f"{run.parent.name}/{run.name}"] = resumed(run)
    file.write_text(json.dumps(found, indent=2) + "\n")
