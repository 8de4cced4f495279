"""Test the papers' claims: tune and train each contender, time it, and write the results.

    python -m experiments.claims --data DATA [STUDY ...]

DATA has a folder for each data set that a `study.yaml` names. An interrupted run goes on.
"""

import argparse
from pathlib import Path

from experiments.claims import costs, plots, records
from experiments.claims.study import contenders_of, suffix
from experiments.claims.training import tune_and_train
from experiments.run import HERE
from experiments.tables import publish, write_rows

STUDIES = ("blocks", "sharing", "order", "simplified")
STAGES = ("train", "time", "report")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"of: {', '.join(STUDIES)}")
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--size", choices=("small", "paper"), default="small")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"{', '.join(unknown)} is not one of: {', '.join(STUDIES)}")
    size = arguments.size
    for study in (HERE / name for name in arguments.studies or STUDIES):
        contenders = contenders_of(study, size, arguments.data, arguments.runs)
        if "train" in arguments.stages:
            for contender in contenders:
                records.record(study, size, contender, tune_and_train(contender))
        if "time" in arguments.stages:
            write_rows(records.table(study, "costs", size), costs.measure(contenders))
        if "report" in arguments.stages:
            publish(records.table(study, "results", size), results := records.summary(study, size))
            figure = plots.plot(results, records.rows_of(study, "curves", size))
            figure.savefig(study / f"results{suffix(size)}.png", dpi=90)


if __name__ == "__main__":
    main()
