import csv
import io
import json

import pyarrow.parquet
import pytest

import odeformer as of
from odeformer import migrations
from odeformer.files.report import Report
from odeformer.files.rows import TableOptions
from odeformer.files.writing import write_table
from odeformer.tasks.text.classification.table import read_labelled, read_texts, wanted_columns

PAIRS = [
    ("Fine, but; long", "good"),
    ("NA", "bad"),
    ('He said "no"\nand left', "bad"),
    ("null", "good"),
    ("007", "good"),
    ("Größe", "bad"),
]


def table(rows, separator=",", end="\n", **settings):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **settings).writerows(rows)
    return text.getvalue().replace("\n", end)


def read(
    tmp_path, content, name="a.csv", text=None, label=None, kind="classes", report=None, **how
):
    (tmp_path / name).write_bytes(content.encode())
    wanted = wanted_columns({"text": text, "label": label}, kind)
    return read_labelled(tmp_path / name, TableOptions(**how), wanted, kind, report or Report())


CLEAN = [("text", "label"), *PAIRS]
SAVED = {
    "clean": table(CLEAN),
    "mark and windows": "\ufeff" + table(CLEAN, end="\r\n"),
    "semicolons": table(CLEAN, ";"),
    "excel's hint": "sep=;\n" + table(CLEAN, ";"),
    "tabs": table(CLEAN, "\t"),
    "all quoted": table(CLEAN, quoting=csv.QUOTE_ALL),
    "letter case": table([(" Text", "LABEL "), *PAIRS]),
    "title": "Reviews\n\n" + table(CLEAN),
    "padded title": table([("Reviews", ""), ("", ""), *CLEAN]),
    "title with a comma": "Reviews, March\n" + table(CLEAN),
    "title and no header": "Reviews\n" + table(PAIRS),
    "empty rows": table([*CLEAN[:3], (), ("", ""), *CLEAN[3:], ("", "")]),
    "no header": table(PAIRS),
    "no header, label first": table([pair[::-1] for pair in PAIRS], "\t"),
    "more columns": table([(n or "id", *row[::-1], "") for n, row in enumerate(CLEAN)]),
    "other usual names": table([("Review", "Sentiment"), *PAIRS]),
    "two files joined": table([*CLEAN[:3], CLEAN[0], *CLEAN[3:]]),
    "two exports joined": "".join(
        "\ufeff" + table([header, *rows], quoting=csv.QUOTE_ALL)
        for header, rows in [(CLEAN[0], PAIRS[:3]), (("Text", "Label"), PAIRS[3:])]
    ),
    "old mac": table(CLEAN, end="\r"),
    "python on windows": table(CLEAN, end="\r\r\n"),
    "a space after each comma": table(CLEAN, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "notes above the header": table([("Exported", "March"), ("By", "Ana"), *CLEAN]),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == PAIRS


def test_json_lines_with_any_letter_case_and_kind_of_label(tmp_path):
    lines = [json.dumps({"Text": text, "LABEL": n % 2}) for n, (text, _) in enumerate(PAIRS)]
    got = read(tmp_path, "\r\n\r\n".join(lines), "a.JSONL")
    assert got == [(text, str(n % 2)) for n, (text, _) in enumerate(PAIRS)]


def test_a_quotation_mark_in_unquoted_tsv_is_text(tmp_path):
    pairs = [('"Wow" was, all', "1"), ('"never closed', "0"), ("plain, this", "1"), ('6"', "0")]
    assert read(tmp_path, "".join(f"{text}\t{label}\n" for text, label in pairs), "a.tsv") == pairs


def test_a_label_that_is_also_a_usual_column_name_is_no_header(tmp_path):
    pairs = [("one two", "review"), ("three four", "spam"), ("five", "review"), ("six!", "spam")]
    assert read(tmp_path, table(pairs)) == pairs


def test_a_header_with_its_own_names_is_found_and_reported(tmp_path):
    report = Report()
    assert read(tmp_path, table([("Satz", "Urteil"), *PAIRS], ";"), report=report) == PAIRS
    assert report.columns == {"text": "Satz", "label": "Urteil"}


def test_columns_that_are_not_plain_are_listed_with_the_flags_that_pick_them(tmp_path):
    content = table([("Titel", "Satz", "Urteil"), *[("t", *pair) for pair in PAIRS]])
    with pytest.raises(ValueError, match="1 'Titel', 2 'Satz', 3 'Urteil'.*--data.text_column"):
        read(tmp_path, content)
    assert read(tmp_path, content, text="satz", label=3) == PAIRS
    with pytest.raises(ValueError, match="no column 'body'.*'Titel'"):
        read(tmp_path, content, text="body")


def test_rows_that_lack_a_label_are_counted(tmp_path):
    with pytest.warns(UserWarning, match="1 row.*line 2"):
        assert read(tmp_path, table([CLEAN[0], ("unlabelled", ""), *PAIRS])) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,x\nwell, no,y\nb,x\n", "line 3 has 3 cells"),
        ("a.csv", 'text,label\na,x\n"open,y\nb,x\n', "line 3 has a quotation mark"),
        ("a.csv", "\n\n", "is empty"),
        ("a.csv", "only\none\ncolumn\n", "no row with two cells"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text"\n', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a", "Text": "b", "label": 1}', "1 'text', 2 'Text'"),
        ("a.jsonl", '{"text": ["a", "b"], "label": 1}', "line 1 has .* words joined"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "--data.labels tags"),
        ("a.json", '{"text": {"0": "a"}, "label": {"0": "x"}}', "an example in each row"),
        ("a.xlsx", "PK", "Save it as CSV"),
        ("a.parquet", "PAR1", "cannot be read as Parquet"),
        ("a.xls", "?", "Save it as CSV"),
        ("a.csv", "text,label\n", "no rows below its header"),
        ("a.csv", "stars,text,label\n1,a,\n2,b,\n1,c,\n", "'label' .* is blank.*label_column"),
        ("a.csv", "id,text\n1,a\n2,b\n", "not plain"),
        ("a.csv", "text,label\na,x\nlabel,text\ny,b\n", "line 3 repeats the header in another"),
        ("a.csv", "text,label,note\na,x,\nwell, no,y,\nb,x,\n", "line 3 has 4 cells"),
        ("a.csv", "a, b;x\nc, d;y\ne, f;x\n", "--data.separator"),
        ("a.csv", "What did you think of it?,Verdict\na,x\nb,x\nc,y\nd,y\n", "--data.header"),
        ("a.csv", "so so,z\nvery good,x\nquite good,x\nbad,y\nno good,y\n", "--data.header"),
        ("a.jsonl", "".join(f'{{"k{n}": 1}}\n' for n in range(2001)), "limit of 2,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_table_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, name)


NOTES = [(f"note number {n} of many", "xy"[n % 2]) for n in range(12)]


@pytest.mark.parametrize("place", [1, 5, 12])
def test_a_text_that_reads_like_a_columns_name_costs_no_row(tmp_path, place):
    pairs = [*NOTES[:place], ("message", "other"), *NOTES[place:]]
    assert read(tmp_path, table(pairs)) == pairs


@pytest.mark.parametrize("start", ["lone text\t\n" * 3, "lone text\n" * 3, "\tx\n" * 3])
def test_incomplete_rows_at_the_top_are_counted_too(tmp_path, start):
    report = Report()
    assert read(tmp_path, start + table(NOTES, "\t"), "a.tsv", report=report) == NOTES
    assert report.left_out == 3


def test_examples_above_a_header_are_counted(tmp_path):
    report = Report()
    assert read(tmp_path, table([*NOTES[:4], CLEAN[0], *NOTES[4:]]), report=report) == NOTES[4:]
    assert report.left_out == 4


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("last", [3, 9])
@pytest.mark.parametrize("kind", ["classes", "numbers"])
def test_two_stray_quotation_marks_swallow_no_rows(tmp_path, separator, order, last, kind):
    pairs = [(t, c if kind == "classes" else str(n + 0.5)) for n, (t, c) in enumerate(NOTES)]
    pairs[2], pairs[last] = ('"so it began', pairs[2][1]), ('a record of 12"', pairs[last][1])
    content = "".join(separator.join(row[::order]) + "\n" for row in [CLEAN[0], *pairs])
    with pytest.raises(ValueError, match=f"lines 4 and {last + 2} .*--data.quotes false"):
        read(tmp_path, content, kind=kind)
    assert read(tmp_path, content, kind=kind, quotes=False) == pairs
    assert len(read(tmp_path, content, kind=kind, quotes=True)) == 14 - last


@pytest.mark.parametrize("inner", ["\n\tindented\n\tagain", ", and\nthen, too\nmore", ";\nb;\nc"])
def test_separators_and_line_breaks_in_quoted_cells_are_text(tmp_path, inner):
    pairs = [(text + inner, label) for text, label in NOTES]
    assert read(tmp_path, table(pairs)) == read(tmp_path, table([CLEAN[0], *pairs])) == pairs


def test_a_lone_carriage_return_does_not_end_a_row(tmp_path):
    assert read(tmp_path, "text,label\na\rb,x\nc,y\n") == [("a\nb", "x"), ("c", "y")]


def test_the_flags_settle_each_doubt(tmp_path):
    rows = [("What did you think of it?", "Verdict"), *NOTES]
    assert read(tmp_path, table(rows), header=True) == NOTES
    assert read(tmp_path, table(rows), header=False) == rows
    assert read(tmp_path, table([("My", "survey"), *rows]), header=2) == NOTES
    assert read(tmp_path, table(NOTES, "~"), separator="~") == NOTES


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["1.5", "-2", "1e3", "NA"], [1.5, -2, 1000]),
        (["1,5", "−2", "1,250"], [1.5, -2, 1.25]),
        (["1,234.5", "2", "#DIV/0!"], [1234.5, 2]),
        (["1.234,5", "1.000", "2\u00a0000,5"], [1234.5, 1000, 2000.5]),
        (["1.234", "0"], [1.234, 0]),
        (["1,250", "2"], "'1,250' in line 2 has a comma"),
        (["1.5", "2,5"], "'2,5' in line 3 has a comma"),
        (["1", "50%"], "'50%' in line 3 is not a plain number"),
        (["1", "2", "3", "4", "5", "6.5", "21.5"], "Line 8 .* is the total"),
        (["1", "1e999"], "over the limit"),
    ],
)
def test_numbers_are_read_or_refused_with_their_line(tmp_path, cells, wanted):
    content = table([("text", "score"), *[("a text", cell) for cell in cells]], ";")
    if isinstance(wanted, str):
        with pytest.raises(ValueError, match=wanted):
            read(tmp_path, content, kind="numbers")
    else:
        assert [float(value) for _, value in read(tmp_path, content, kind="numbers")] == wanted


TEXTS = ["Fine, but long", "dull", "what a film; go", "message"]


@pytest.mark.parametrize(
    "content",
    [
        table([[text] for text in ["text", *TEXTS]]),
        "\n".join(["Text", *TEXTS]),
        "\n".join(TEXTS),
        table([("", "text"), *enumerate(TEXTS)]),
        table([("Datum", "Satz"), *[("May", text) for text in TEXTS]], ";"),
        table([CLEAN[0], *[(text, "") for text in TEXTS]]),
        table([("good", text) for text in TEXTS], "\t"),
        table(enumerate(TEXTS)),
        table([("input", "prediction", "probability_a"), *[(text, "a", 1) for text in TEXTS]]),
    ],
)
def test_the_texts_of_a_table_without_labels_are_found(tmp_path, content):
    (path := tmp_path / "a.csv").write_text(content, encoding="utf-8")
    found, column = read_texts(path, TableOptions(), None, {"text": "Satz"}, "classes")
    assert found.column(column) == TEXTS


@pytest.mark.parametrize("text", ["-big", "'-big", "''=1", "'quoted'", "-3.5", "'-3.5", "'"])
def test_a_cell_that_predict_guarded_comes_back_as_it_was(tmp_path, text):
    write_table(tmp_path / "a.csv", [("text", "prediction"), (text, "a")], marked=False)
    found, column = read_texts(tmp_path / "a.csv", TableOptions(), None, None, "classes")
    assert found.column(column) == [text]


@pytest.mark.parametrize(
    "odd", [pyarrow.array([2**62], pyarrow.timestamp("us")), pyarrow.array([b"\xff"])]
)
def test_a_column_of_parquet_fails_a_read_only_if_it_is_used(tmp_path, odd):
    columns = pyarrow.table({"text": ["a"], "label": ["b"], "seen": odd})
    pyarrow.parquet.write_table(columns, path := tmp_path / "a.parquet")
    assert read_texts(path, TableOptions(), None, None, "classes")[0].column(0) == ["a"]
    with pytest.raises(ValueError, match=f"{str(odd.type)[:6]}.*Store it as text"):
        read_texts(path, TableOptions(), "seen", None, "classes")


def test_a_list_is_tags_and_in_an_earlier_run_its_brackets(tmp_path):
    content = '{"text": ["a"], "label": ["x"]}'
    assert read(tmp_path, content.replace('["a"]', '"a"'), "a.json", kind="tags") == [
        ("a", '["x"]')
    ]
    data = {"class_path": "LabelledText", "init_args": {"path": str(tmp_path / "a.json")}}
    stored = migrations.config({"format_version": 4, "data": data}, "")["data"]["init_args"]
    assert read(tmp_path, content, "a.json", formats=stored["formats"]) == [('["a"]', '["x"]')]


def test_a_blank_cell_is_no_tags_but_a_line_without_the_cell_is_no_example(tmp_path):
    report, content = Report(), "text,tags\none,a;b\ntwo,\nThe end\n"
    assert read(tmp_path, content, kind="tags", report=report) == [("one", "a;b"), ("two", "")]
    assert report.left_out == 1


@pytest.mark.parametrize("labels", ["classes", "tags"])
def test_common_labels_that_differ_in_case_need_a_flag(tmp_path, labels):
    def classes(keys, **flags):
        rows = "".join(f"bar {n},{key}\n" for n, key in enumerate(keys))
        (tmp_path / "a.csv").write_text(f"text,label\n{rows}")
        return of.LabelledText(tmp_path / "a.csv", labels=labels, **flags).class_names()

    assert classes("CG" * 40 + "cc") == ["C", "G"]
    with pytest.raises(ValueError, match="20 rows with the label 'C' and 10 with 'c'.*case_sens"):
        classes("CGCc" * 10)
    assert classes("CGCc" * 10, case_sensitive=True) == ["C", "G", "c"]
    assert classes("CGCc" * 10, case_sensitive=False) == ["C", "G"]
