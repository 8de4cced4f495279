import warnings
from collections import Counter

import pytest

from odeformer.files import labels


@pytest.mark.parametrize(
    ("given", "known", "wanted"),
    [
        (["1.0", "1.0", "1", "0.0"], [], {"0", "1"}),
        (["Good", "good", "good", "bad"], [], {"good", "bad"}),
        (["1.1", "1.10", "01", "1"], [], {"1.1", "1.10", "01", "1"}),
        (["1", "0"], ["0.0", "1.0"], {"0.0", "1.0"}),
        (["1", "1.0"], ["1", "1.0"], {"1", "1.0"}),
    ],
)
def test_spellings_of_one_label_are_one_class(given, known, wanted):
    assert set(labels.spellings(Counter(given), known, "a.csv").values()) == wanted


@pytest.mark.parametrize(
    "cell",
    ["a, b c", "a;b c;", "a|b c|a", '["a", "b c"]', "['a', 'b c']", "['a' 'b c']", "[a,b c]"],
)
def test_tags_as_people_and_programs_join_them(cell):
    assert labels.tags(cell) == ["a", "b c"]


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["0.5", "1", "2,5"], "numbers"),
        (["a", "a;b", "c"], "tags"),
        (["1", "2", "3.0", "NA"], None),
        (["Food, drink", "Travel"], None),
    ],
)
def test_classes_that_look_like_something_else_get_a_warning(names, advice):
    with warnings.catch_warnings(record=True, action="always") as caught:
        labels.warn_unless_classes(names, "a.csv")
    got = [str(warning.message).rpartition("--data.labels ")[2] for warning in caught]
    assert got == ([f"{advice}."] if advice else [])
