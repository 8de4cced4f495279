"""Any table, written by other libraries in any supported form, is read back or refused."""

import csv
import io
import json
import random

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from odeformer.errors import UsageError
from odeformer.files.report import Report
from odeformer.files.rows import TableOptions
from odeformer.tasks.text.classification.table import read_labelled, wanted_columns

WORDS = ["film", "was", "good", "text", "message", "NA", "007", "Größe", "猫", "=1+1", "it's"]
WORDS += ['12"', '"so', '"quoted"', "a,b", "well,", "x;", "|", "\t", "\n", "\n\n", "\\"]
LABELS = {
    "classes": lambda rng: rng.choice(["pos", "neg", "review"]),
    "numbers": lambda rng: repr(round(rng.uniform(-5, 5), 2)),
    "tags": lambda rng: rng.choice(",;|").join(rng.sample("abcd", rng.randint(1, 3))),
}
FORMS = ["csv", "csv", "csv", "tsv", "bare.tsv", "jsonl", "json", "parquet", "xlsx"]


def draw(rng, kind, bare):
    words = rng.sample(WORDS, rng.randint(3, len(WORDS)))
    words = [word for word in words if word.strip() or not bare]
    words = [word for word in words if not (bare and word == '"quoted"')] or ["film"]
    pairs = []
    for n in range(rng.randint(15, 30)):
        text = " ".join(
            [*rng.choices(words, k=rng.randint(1, 6)), f"item{n}"][:: rng.choice([1, -1])]
        )
        label = "" if kind != "tags" and rng.random() < 0.1 else LABELS[kind](rng)
        pairs.append(("" if label and rng.random() < 0.05 else text.strip(), label))
    return pairs


def write(rng, path, pairs):
    named = path.suffix in (".jsonl", ".json", ".parquet") or rng.random() < 0.7
    order = rng.sample(range(3), 3) if named and rng.random() < 0.5 else rng.sample(range(2), 2)
    header = [
        (rng.choice(["text", "Review"]), rng.choice(["label", "LABEL"]), "id")[n] for n in order
    ]
    rows = [[(*pair, str(place))[n] for n in order] for place, pair in enumerate(pairs)]
    objects = [dict(zip(header, [cell or None for cell in row], strict=True)) for row in rows]
    if path.suffix == ".parquet":
        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), path)
    for extra in rng.sample([[], [""] * len(order), header][: 2 + named], rng.randint(0, 2)):
        rows.insert(rng.randint(1, len(rows)), extra)
    rows = [["My table"], []] * (named and rng.random() < 0.3) + [header] * named + rows
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append([cell or None for cell in row])
        for cell in (cell for row in book.active for cell in row if cell.value):
            cell.data_type = "s"  # typed as text, not as a formula
        return book.save(path)
    text = io.StringIO()
    if path.suffix == ".json":
        json.dump(objects, text, indent=1)
    elif path.suffix == ".jsonl":
        text.writelines(json.dumps(item, ensure_ascii=False) + "\n" for item in objects)
    elif "bare" in path.name:
        text.writelines("\t".join(row) + "\n" for row in rows)
    else:
        separator = "\t" if path.suffix == ".tsv" else rng.choice(",,;|\t")
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(rows)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    path.write_text(text.getvalue(), encoding, newline=rng.choice(["\n", "\r\n", "\r"]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", LABELS)
def test_every_row_is_read_or_reported(tmp_path, kind, tables=150):
    refused = 0
    for seed in range(tables):
        rng, report = random.Random(f"{kind} {seed}"), Report()
        path = tmp_path / f"{seed}.{rng.choice(FORMS)}"
        pairs = draw(rng, kind, "bare" in path.name)
        write(rng, path, pairs)
        wanted = wanted_columns({"text": None, "label": None}, kind)
        try:
            got = read_labelled(path, TableOptions(), wanted, kind, report)
        except UsageError as error:
            assert "--data." in str(error)
            refused += 1
            continue
        assert got == [pair for pair in pairs if all(pair)], path.name
        assert len(got) + report.left_out == len(pairs), path.name
    assert refused <= 0.03 * tables
