"""Stop a tiny run of each task half way, and note how it scores then and after a resume.

    PYTHONPATH=<a checkout of the release> python make.py <its format>

Run it in this folder, once for each released format. The runs' paths are made relative.
"""

import io
import json
import shutil
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

import lightning
import torch

from odeformer.cli.main import main

SMALL = """--model.dim 8 --model.heads 2 --model.depth 2 --model.dropout 0
--trainer.max_steps 6 --trainer.val_check_interval 3 --trainer.check_val_every_n_epoch null
--trainer.accelerator cpu"""
CORPUS = "TextCorpus --data.path inputs/corpus.txt --data.context 8"
DATA = {
    "ImageClassification": "ImageFolder --data.path inputs/photos --data.shift 0",
    "LanguageModeling": CORPUS,
    "MaskedLanguageModeling": CORPUS,
    "TextClassification": "LabelledText --data.path inputs/table.csv --data.tokenizer char",
    "Translation": "ParallelText --data.path inputs/pairs --data.tokenizer char --data.context 28",
    "Reasoning": "Puzzles --data.path inputs/bits.csv --model.rounds 2 --model.test_rounds 2",
}
SERIES = {  # from format 6 on
    "Forecasting": "--data.path inputs/tank.csv --data.inputs [pump] --model.state hidden",
    "Forecasting-season": "--data.path inputs/waves.csv --model.state hidden",
    "Forecasting-observed": """--data.path inputs/bodies.csv --data.object_column body
        --data.inputs [charge] --model.rates.x vx --model.vectors [[x,y,z],[vx,vy,vz]]""",
    "SeriesClassification": "--data.path inputs/patients.csv --data.label_column sick",
}
SUMS = "--data.path inputs/sums.csv"
WAYS = {  # of answering and of laying a problem out, from format 5 on
    "ends": f"{SUMS} --model.layout ends --model.backwards true --model.reach near",
    "free": f"{SUMS} --model.layout free --model.reach near",
    "many": "--model.answers many --model.layout cells --model.reach all",
    "searched": "--model.answers searched --model.layout cells --model.reach all",
    "graphs": "--data Graphs --data.path inputs/graphs.jsonl --model.reach near",
}
# With an epoch in each batch, a resume does not depend on the order of the examples.
WHOLE_BATCHES = "--data.batch_size 64"
CHECKPOINTS = "--model.solver.gradient checkpoint --model.solver.checkpoints 2 --data.batch_size 4"


class KilledError(Exception):
    pass


class Kill(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            raise KilledError


def scores(run):
    with redirect_stdout(io.StringIO()) as out:
        assert not main(["validate", str(run), "--json"])
    return {k: v for k, v in json.loads(out.getvalue()).items() if isinstance(v, float | int)}


def make(name, version):
    run, resumed = Path(str(version), name), Path("resumed")
    task, _, way = name.partition("-")
    flags = CHECKPOINTS if version >= 4 else WHOLE_BATCHES
    flags += f" {SERIES[name]}" if name in SERIES else " --model.mlp_ratio 1"
    if task == "Reasoning" and way:
        flags += f" {WAYS[way]} --model.test_rounds null"
    elif (task, version >= 4) == ("Reasoning", True):
        flags += " --data.path inputs/grids.csv --data.grid [3,3]"
    words = f"fit --model {task} --data {DATA.get(task, 'Series')} {SMALL} {flags} --out {run}"
    with suppress(KilledError):
        main([*words.split(), "--trainer.callbacks", "__main__.Kill"])
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    shutil.copytree(run, resumed)
    found = {"stopped": scores(resumed)}
    assert not main(["fit", "--out", str(resumed), "--resume"])
    weights = torch.load(resumed / "checkpoint.ckpt")["state_dict"].values()
    found["resumed"] = scores(resumed)
    found["weights"] = sum(float(weight.abs().sum()) for weight in weights)
    shutil.rmtree(resumed)
    return found


if __name__ == "__main__":
    version = int(sys.argv[1])
    tasks = [task for task in DATA if task != "Reasoning" or version >= 3]
    tasks += [f"Reasoning-{way}" for way in WAYS if version >= 5]
    tasks += [name for name in SERIES if version >= 6]
    found = {task: make(task, version) for task in tasks}
    Path(str(version), "scores.json").write_text(json.dumps(found, indent=2) + "\n")
