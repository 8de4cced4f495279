"""A task and data of one's own can do what the built-in ones can."""

import csv
import math
import sys
from pathlib import Path

import lightning
import onnxruntime
import pytest
import torch
from helpers import QUIET, command, refusal
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC

import odeformer as of
from odeformer.training.trials import Trials

X = torch.randn(30, 4, 8, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0, 0] > 0).long()
SHORT = {"max_steps": 2, "enable_progress_bar": False}


class Pair(of.Task):
    metric, higher_is_better = "auroc", True

    def __init__(self, **settings):
        super().__init__(**settings)
        self.first = of.ODETransformer(8, 1, 2, solver=of.Solver("rk4"))
        self.second = of.ODETransformer(8, 1, 3)

    def forward(self, x):
        return self.second(self.first(x))[:, 0, 0]

    def step(self, batch):
        x, y = batch
        logits = self(x)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, y.float())
        return {"loss": loss, "preds": logits.sigmoid(), "target": y}

    def configure_metrics(self):
        return {"auroc": BinaryAUROC()}

    def predict(self, inputs):
        rows = [int(one["row"] if isinstance(one, dict) else one) for one in inputs]
        return self(X[rows])


class Rows(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(X, Y), batch_size=7)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


sys.modules["own"] = sys.modules[__name__]
NAMED = ["--model", "own.Pair", "--data", "own.Rows"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("own")
    command("fit", *NAMED, "--trainer.max_steps", 2, "--out", out)
    return out


@pytest.fixture(scope="module")
def logits(run):
    return of.Run(run, {"model": "own.Pair", "data": "own.Rows"}).task(X).detach()


def methods(task):
    return [solver.method for solver in task.solvers.values()]


def test_a_metric_is_taken_over_the_whole_data_set(run, logits):
    scores = command("test", *NAMED, run, "--json").json
    assert scores["auroc"] == pytest.approx(roc_auc_score(Y, logits))
    assert scores["nfe"] == 2 * 4 + 3


def test_each_transformer_keeps_its_solver(tmp_path):
    config = {"model": Pair, "data": Rows, "trainer": SHORT}
    assert methods(of.fit(config, tmp_path).task) == ["rk4", "euler"]
    changes = {"class_path": Pair, "solver": {"gradient": "adjoint"}}
    longer = config | {"model": changes, "trainer": {"max_steps": 4}}
    task = of.fit(longer, tmp_path, resume=True).task
    assert list(task.solvers.values()) == [
        of.Solver(m, gradient="adjoint") for m in ("rk4", "euler")
    ]
    assert Pair.load_from_checkpoint(tmp_path / "checkpoint.ckpt").solvers == task.solvers


def test_predict_serves_texts_tables_and_the_datas_own_loader(run, logits, tmp_path):
    rows = command("predict", run, 3, 5, *NAMED, "--json").json
    assert [row["prediction"] for row in rows] == pytest.approx(logits[[3, 5]].tolist(), abs=1e-5)
    rows = command("predict", run, *NAMED, "--json").json
    assert [row["prediction"] for row in rows] == pytest.approx(logits.tolist(), abs=1e-5)
    (tmp_path / "new.csv").write_text("A title\nname;row\nann;4\n")
    command("predict", run, *NAMED, "--table", tmp_path / "new.csv", "--out", tmp_path / "o.csv")
    (row,) = csv.DictReader((tmp_path / "o.csv").read_text().splitlines())
    assert (row["name"], float(row["prediction"])) == (
        "ann",
        pytest.approx(float(logits[4]), abs=1e-5),
    )
    assert "--model own.Pair" in refusal("predict", run, 3)


def test_export_writes_its_forward(run, logits, tmp_path):
    command("export", run, *NAMED, "--out", tmp_path / "a.onnx")
    (got,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": X.numpy()})
    assert got == pytest.approx(logits.numpy(), abs=1e-4)


def test_init_starts_from_a_run_of_the_same_class(run, logits, tmp_path):
    model = {"class_path": Pair, "lr": 1e-9}
    config = {
        "init": str(run),
        "model": model,
        "data": Rows,
        "trainer": SHORT,
        "seed_everything": 1,
    }
    assert torch.allclose(of.fit(config, tmp_path).task(X), logits, atol=1e-5)


def test_a_metric_that_starts_as_nan_does_not_keep_the_first_model(tmp_path):
    class Late(Pair):
        def summarise(self, means):
            return means | ({"auroc": math.nan} if self.current_epoch == 0 else {})

    run = of.fit({"model": Late, "data": Rows, "trainer": {"max_epochs": 2}}, tmp_path)
    assert 0 <= run.best()["auroc"] <= 1


def test_a_run_is_scored_under_the_trainer_settings_that_it_needs(tmp_path):
    class Forces(Pair):
        def step(self, batch):
            with torch.enable_grad():
                x = batch[0].clone().requires_grad_()
                assert torch.autograd.grad(self(x).sum(), x)[0].dtype == torch.float64
            return super().step(batch)

    trainer = SHORT | {"inference_mode": False, "precision": "64-true"}
    run = of.fit({"model": Forces, "data": Rows, "trainer": trainer}, tmp_path)
    assert run.score("val") == pytest.approx(run.best())


def test_its_trials_pick_a_setting(tmp_path):
    class Rates(Pair):
        @classmethod
        def trials(cls, data, settings, checked):
            return Trials([{"lr": 1e-9}, {"lr": 1e-2}])

    trainer = {"max_steps": 125, "enable_progress_bar": False, "limit_val_batches": 1}
    model = {"class_path": Rates, "solver": {"method": "euler", "steps": 1}}
    run = of.fit({"model": model, "data": Rows, "trainer": trainer}, tmp_path)
    assert run.config()["model"]["init_args"]["lr"] == 1e-2


@pytest.mark.parametrize("stored", sorted((Path(__file__).parents[1] / "stopped/5").glob("*/")))
def test_trainer_predict_serves_every_task(stored, monkeypatch):
    monkeypatch.chdir(stored.parents[1])
    opened = of.Run(stored)
    trainer = lightning.Trainer(**QUIET, limit_predict_batches=1)
    (outputs,) = trainer.predict(opened.task, datamodule=opened.data)
    batch = next(iter(opened.data.test_dataloader()))
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    assert len(first) == len(batch if isinstance(batch, torch.Tensor) else batch[0])
