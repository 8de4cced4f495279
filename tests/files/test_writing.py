import pytest

from odeformer.files.writing import guarded, unguarded

FORMULAS = ["=1", " =A1", "＝1", "-2+3", "+A1", "-(1+2)*3", "@SUM(A1)", "-a b HYPERLINK (C1)"]
FORMULAS += ["+Sheet2!A1", "-2+3+cmd|' /C calc' ! A0"]
TEXTS = ["@ann thanks! Great", "- so good", "-5 degrees", "-3.5", "-5%", "-+-+", "-3 5 -7", "a=b"]


@pytest.mark.parametrize("cell", FORMULAS)
def test_a_formula_gets_an_apostrophe_that_comes_off_again(cell):
    assert guarded(cell) == f"'{cell}"
    assert unguarded(guarded(cell)) == cell


@pytest.mark.parametrize("cell", [*TEXTS, "'quoted'", "'-3.5"])
def test_any_other_text_is_written_exactly(cell):
    assert guarded(cell) == unguarded(cell) == cell
