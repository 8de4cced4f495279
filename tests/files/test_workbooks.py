import datetime
import re
from zipfile import ZipFile

import openpyxl
import pytest

import odeformer as of
from odeformer.errors import UsageError
from odeformer.files.rows import TableOptions
from odeformer.files.tables import read_rows


def workbook(path, value, code="General", header=("input", "target", "note")):
    book = openpyxl.Workbook()
    book.active.append(header)
    book.active.append(["a", value, datetime.time(9)])
    book.active["B2"].number_format = code
    book.save(path := path / "a.xlsx")
    return path


def rewrite(path, changes):
    with ZipFile(path) as file:
        parts = {name: file.read(name).decode() for name in file.namelist()}
    with ZipFile(path, "w") as file:
        for name, part in parts.items():
            for pattern, replacement in changes.items():
                part = re.sub(pattern, replacement, part)
            file.writestr(name, part)


def target(path, **options):
    return "".join(of.Puzzles(str(path), **options).found["train"][0].target[0])


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (101, "00000000", "00000101"),
        (12345, "000", "12345"),
        (51234, r"000\-0000", "005-1234"),
        (123456789012345, "General", "123456789012345"),
        (0.1 + 0.7, "General", "0.8"),
        (-2.5, "0", "-3"),
        (1234.5, "#,##0.00", "1,234.50"),
        (0.25, "0.0##", "0.25"),
        (0.125, "0.0%", "12.5%"),
        (-5, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($5)"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 3, 1), "yyyy-mm-dd", "2024-03-01"),
        ("a_x0009_b_x005F_x0041_", "@", "a\tb_x0041_"),
        ("a_xD83D__xDE00_", "@", "a😀"),
    ],
)
def test_a_cell_is_the_text_that_the_spreadsheet_shows(tmp_path, value, code, shown):
    assert target(workbook(tmp_path, value, code)) == shown


@pytest.mark.parametrize(
    ("value", "code"), [(10**20, "0"), (datetime.datetime(2024, 3, 4), "d-mmm"), (0.5, "# ?/?")]
)
def test_a_cell_whose_text_is_lost_is_named(tmp_path, value, code):
    with pytest.raises(UsageError, match="Cell B2 .* as text"):
        target(workbook(tmp_path, value, code))


def test_a_number_to_predict_keeps_the_digits_that_its_format_hides(tmp_path):
    path = workbook(tmp_path, 0.1234, "0%", ("text", "score", "note"))
    assert of.LabelledText(path, labels="numbers").found["train"] == [("a", 0.1234)]


def test_without_formats_a_cell_is_its_stored_value(tmp_path):
    assert target(workbook(tmp_path, 101, "00000"), formats=False) == "101"


@pytest.mark.parametrize(
    "changes",
    [
        {r"schemas.openxmlformats.org/(spread\w+|office\w+)/2006": r"purl.oclc.org/ooxml/\1"},
        {"<fill>.*?</fill>": "<fill/>"},
        {'<family val="2"': '<family val="34"', '<color theme="1"': '<color rgb="red"'},
        {'<dimension ref="A1:C2"': '<dimension ref="A1"'},
    ],
    ids=["strict", "empty fill", "odd font", "too few rows"],
)
def test_a_workbook_as_other_programs_write_it(tmp_path, changes):
    rewrite(path := workbook(tmp_path, 101, "00000"), changes)
    assert target(path) == "00101"


def test_the_sheets_that_were_not_read_are_named(tmp_path):
    book = openpyxl.Workbook()  # its first sheet stays empty
    book.create_sheet("Notes").append(["Made by", "Ana"])
    for title in ("March", "April"):
        sheet = book.create_sheet(title)
        for row in [("text", "label"), (title, "#N/A")]:
            sheet.append(row)
    book.save(path := tmp_path / "a.xlsx")
    with pytest.warns(UserWarning, match="'March' .* not 'April', 'Notes'.*--data.sheet"):
        assert read_rows(path, TableOptions(), names=["text"])[1].cells == ["March", ""]
    assert read_rows(path, TableOptions(sheet="april"))[1].cells == ["April", ""]
