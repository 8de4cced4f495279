import hashlib
import random

import numpy as np
import pytest

import odeformer as of
from odeformer.tasks.common.splitting import by_content, by_position, marks_of
from odeformer.tasks.text.language import corpus_parts


def parts(tmp_path, rows):
    lines = [f"{text},{label}\n" for text, label in [("text", "label"), *rows]]
    (tmp_path / "a.csv").write_text("".join(lines))
    data = of.LabelledText(tmp_path / "a.csv")
    return [{text for text, _ in data.examples(part)} for part in ("train", "val")]


ROWS = [(f"text {n}", "ab"[n % 2]) for n in range(1000)]


def test_the_tenth_is_that_of_a_fixed_hash(tmp_path):
    def low(text):
        digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") / 2**64 < 0.1

    assert parts(tmp_path, ROWS)[1] == {text for text, _ in ROWS if low(text)}


def test_adding_shuffling_or_relabelling_rows_moves_no_other(tmp_path):
    train, val = parts(tmp_path, ROWS)
    rows = [(text, "ba"[n % 2]) for n, (text, _) in enumerate(ROWS)] + [("new", "a"), ("too", "b")]
    random.Random(0).shuffle(rows)
    later_train, later_val = parts(tmp_path, rows)
    assert train <= later_train
    assert val <= later_val


def test_copies_fall_together_whatever_their_case_spacing_or_label(tmp_path):
    copies = [(text.upper().replace(" ", "  "), "a") for text, _ in ROWS]
    train, val = ({text.split()[1] for text in part} for part in parts(tmp_path, ROWS + copies))
    assert val
    assert not train & val


def test_each_class_trains_and_is_validated_if_it_has_two_examples():
    classes = np.array([*np.arange(400) // 2, *range(200, 400)])
    held = by_content(marks_of(map(str, range(600))), classes.tolist())
    assert set(classes[~held]) == set(range(400))
    assert set(classes[held]) == set(range(200))


def test_a_limit_only_ever_gives_examples_back_to_training():
    marks = marks_of(map(str, range(2000)))
    before, after = by_content(marks[:1000], [0] * 1000, 50), by_content(marks, [0] * 2000, 50)
    assert before.sum() == after.sum() == 50
    assert not (after[:1000] & ~before).any()


def test_a_table_of_nothing_but_copies_is_refused(tmp_path):
    with pytest.raises(ValueError, match="each class is copies of one"):
        parts(tmp_path, ROWS[:2] * 10)


def test_the_split_by_position_is_the_one_that_stored_runs_had():
    held = by_position([n % 3 for n in range(60)])
    assert np.flatnonzero(held).tolist() == [26, 28, 30, 33, 34, 35]


def test_any_passage_of_a_long_corpus_is_known_again(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_parts, "_SAMPLE", 100_000)
    lines = [f"this is the sentence with the number {n}\n" for n in range(10_000)]

    def span(name, text):
        (tmp_path / name).write_text(text := "".join(text))
        return corpus_parts.Span(tmp_path / name, "utf-8", 0, len(text))

    saw = corpus_parts.seen_in({"train": span("a", lines[:9000]), "val": span("b", lines[-9:])})
    assert len(saw["sentences"]) < 3000
    for start in range(0, 9000, 1000):
        with pytest.raises(ValueError, match="trained on"):
            corpus_parts.unseen(span("c", lines[start : start + 100]), saw)
    new = span("c", [lines[0], *lines[9000:9100]])
    assert corpus_parts.unseen(new, saw) == new
