"""Time neuralforecast's PatchTST on ETTh1, with the study's parts, scaling and horizon.

python -m experiments.series.patchtst DATA/ett/ETTh1.csv --updates 1000
"""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE
from neuralforecast.models import PatchTST

from experiments.tables import read_rows, write_rows

TRAIN, VAL, TEST = 8640, 2880, 2880
RESULTS = Path(__file__).parent / "results" / "patchtst.csv"
# The sizes of the paper's script for this table. The library's own are far larger.
SMALL = {"hidden_size": 16, "n_heads": 4, "linear_hidden_size": 128, "dropout": 0.3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--updates", type=int, required=True)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    wide = pd.read_csv(arguments.table, nrows=TRAIN + VAL + TEST, index_col=0, parse_dates=True)
    wide = (wide - wide[:TRAIN].mean()) / wide[:TRAIN].std(ddof=0)
    table = wide.rename_axis("ds").reset_index().melt("ds", var_name="unique_id", value_name="y")
    with tempfile.TemporaryDirectory() as logs:
        model = PatchTST(
            h=96,
            input_size=336,
            loss=MSE(),
            max_steps=arguments.updates,
            val_check_steps=arguments.updates,
            learning_rate=arguments.lr,
            windows_batch_size=128,
            random_seed=arguments.seed,
            enable_progress_bar=False,
            default_root_dir=logs,
            **SMALL,
        )
        forecaster, start = NeuralForecast([model], freq="h"), time.process_time()
        forecaster.fit(table[table["ds"] < wide.index[TRAIN + VAL]], val_size=VAL)
        seconds = time.process_time() - start
        validation = forecaster.models[0].valid_trajectories[-1][1]
        found = forecaster.cross_validation(table, test_size=TEST, n_windows=None, use_fitted=True)
    mse = ((found["PatchTST"] - found["y"]) ** 2).mean()
    row = {name: getattr(arguments, name) for name in ("seed", "updates", "lr")}
    row |= {"seconds": seconds, "validation": validation, "mse": mse}
    write_rows(RESULTS, [*read_rows(RESULTS), row])


if __name__ == "__main__":
    main()
