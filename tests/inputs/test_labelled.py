import csv
import io
import json

import pytest

from odeformer.inputs.labelled import read_labelled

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


def read(tmp_path, content, name="a.csv", text=None, label=None):
    (tmp_path / name).write_bytes(content.encode())
    return read_labelled(tmp_path / name, "utf-8", text, label)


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
    with pytest.warns(UserWarning, match="line 1 .* as its header"):
        assert read(tmp_path, table([("Satz", "Urteil"), *PAIRS], ";")) == PAIRS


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
        ("a.xlsx", "PK", "Save it as CSV"),
    ],
)
def test_a_broken_table_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, name)
