import numpy as np
import pytest
import torch
from helpers import sentences, write_pairs, write_table

import odeformer as of
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

TEXT = "\n".join(sentences(60)) + "\n"


def corpus(tmp_path, text=TEXT, **settings):
    (tmp_path / "a.txt").write_bytes(text.encode())
    return of.TextCorpus(tmp_path / "a.txt", **({"context": 8} | settings))


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_the_last_tenth_is_held_out_and_each_of_its_tokens_is_scored_once(tmp_path, tokenizer):
    data = corpus(tmp_path, tokenizer=tokenizer)
    windows = torch.cat(list(data.test_dataloader()))
    ids = [windows[0, 0], *windows[:, 1:][windows[:, 1:] >= 0]]
    cut = len(TEXT) * 9 // 10
    assert data.tokenizer.decode(ids) == TEXT[cut:]
    assert not data.has_test
    for batch in data.train_dataloader():
        assert all(data.tokenizer.decode(row) in TEXT[:cut] for row in batch)


def test_tokens_are_mapped_from_a_cache_that_follows_the_files_content(tmp_path, monkeypatch):
    corpus(tmp_path).describe()
    monkeypatch.setattr(Tokenizer, "encode_batch", lambda *_: pytest.fail("encoded again"))
    data = corpus(tmp_path)
    data.describe()
    assert isinstance(data._tokens["train"].array, np.memmap)
    monkeypatch.undo()
    data = corpus(tmp_path, TEXT[::-1])
    assert data.tokenizer.decode(next(iter(data.val_dataloader()))[0]) in TEXT[::-1]


def test_a_folder_names_its_parts_and_words_are_counted_with_line_ends(tmp_path):
    for name, text in {
        "ptb.Train.txt": TEXT,
        "ptb.valid.txt": TEXT,
        "ptb.test.txt": " a red \n dog \n",
    }.items():
        (tmp_path / name).write_text(text)
    data = of.TextCorpus(tmp_path)
    data.describe()
    assert data.has_test
    assert data.tokens_per_word("test") == 14 / 5


@pytest.mark.parametrize("text", ["", "too short"])
def test_a_corpus_shorter_than_the_context_says_so(tmp_path, text):
    with pytest.raises(ValueError, match="too short.*context is 8.*--data.context"):
        corpus(tmp_path, text).describe()


def test_texts_that_are_cut_are_counted(tmp_path):
    data = of.LabelledText(write_table(tmp_path / "a.csv"), tokenizer="char", context=20)
    long = sum(len(text) >= 20 for text in data.texts("char"))
    with pytest.warns(
        UserWarning, match=f"Cut {long} of {len(data.texts('char'))} texts .* 20 tokens"
    ):
        assert max(ids.shape[1] for ids, _ in data.train_dataloader()) == 20


def test_labels_that_differ_in_letter_case_are_one_class(tmp_path):
    path = write_table(tmp_path / "a.csv")
    path.write_text(path.read_text().replace(",other", ",Other", 3))
    with pytest.warns(UserWarning, match="'Other'.* as 'other'"):
        assert of.LabelledText(path).class_names() == ["dog", "other"]


def test_swapped_columns_are_noticed(tmp_path):
    data = of.LabelledText(write_table(tmp_path / "a.csv"), "label", "text")
    with pytest.raises(ValueError, match="--data.label_column"):
        data.describe()


def test_parallel_files_pair_line_by_line_whatever_a_line_holds(tmp_path):
    (tmp_path / "train.EN").write_bytes("\ufeffa\u2028b\r\n\r\nc\td\r\ne\r\n\r\n".encode())
    (tmp_path / "train.de.txt").write_text("x\n\ny\nz")
    data = of.ParallelText(tmp_path, source="de")
    pairs = sorted(data.examples("train") + data.examples("val"))
    assert pairs == [("x", "a\u2028b"), ("y", "c\td"), ("z", "e")]


def test_parallel_files_of_unequal_length_get_both_counts(tmp_path):
    folder = write_pairs(tmp_path / "pairs")
    (folder / "test.tgt").write_text("one\ntwo\n")
    with pytest.raises(ValueError, match=r"test.src has 20 lines, but .*test.tgt has 2\b"):
        of.ParallelText(folder).describe()


def test_a_direction_that_is_not_plain_is_asked_for(tmp_path):
    for name in ("news.fr", "news.de"):
        (tmp_path / name).write_text(TEXT)
    with pytest.raises(ValueError, match="'de', 'fr'.*--data.source"):
        of.ParallelText(tmp_path).describe()
    data = of.ParallelText(tmp_path, target="fr")
    assert len(data.part("train")) + len(data.part("val")) == 60


@pytest.mark.parametrize(
    ("names", "source"),
    [
        (["train.en-US", "train.zh_CN"], None),
        (["train.en-us.txt", "train.de.txt"], "en-US"),
        (["train_en-CA.txt", "train_fr-CA.txt"], "en"),
        (["train.en-US", "train.en-GB"], "EN_us"),
        (["train.de-en.en", "train.de-en.de"], None),
        (["my_en.txt", "my_de.txt"], None),
        (["en-US.train", "de-DE.train"], None),
    ],
)
def test_a_language_may_have_a_region(tmp_path, names, source):
    (tmp_path / names[0]).write_text("a\nb\rc\nd\n")
    (tmp_path / names[1]).write_text("x\ny\nz\r!\n")
    pairs = of.ParallelText(tmp_path, source).found["train"]
    assert pairs == [("a", "x"), ("b c", "y"), ("d", "z !")]


def test_every_table_of_a_folder_is_used_or_reported(tmp_path):
    for name in ("train.csv", "train2.csv", "eval.csv", "notes.csv", "README.md"):
        (tmp_path / name).write_text(f"text,label\n{name} a,x\n{name} b,y\n")
    data = of.LabelledText(tmp_path)
    with pytest.warns(UserWarning, match="Left out 1 file.*'notes.csv'"):
        assert {part: len(rows) for part, rows in data.found.items()} == {"train": 4, "val": 2}
    assert data.report.left_out == 1


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["emma.txt", "the night train.txt", "ulysses.txt"], "not plain which.*Join them"),
        (["emma.txt", "ulysses.txt"], "no train file.*join them"),
        (["train.txt", "train2.txt"], "two files for the train part"),
    ],
)
def test_a_corpus_is_never_picked_from_several_by_chance(tmp_path, names, message):
    for name in names:
        (tmp_path / name).write_text(TEXT)
    with pytest.raises(ValueError, match=message):
        of.TextCorpus(tmp_path).describe()


def test_a_class_of_one_example_is_pointed_out(tmp_path):
    path = write_table(tmp_path / "a.csv")
    path.write_text(path.read_text() + "Total,200\n")
    with pytest.warns(UserWarning, match="just one example.*'200'"):
        of.LabelledText(path).class_names()


def test_a_first_row_whose_label_training_has_is_no_header(tmp_path):
    write_table(tmp_path / "train.csv")
    (tmp_path / "test.csv").write_text("puppy,dog\nold cat,other\nred cat,other\n")
    assert of.LabelledText(tmp_path).examples("test")[0] == ("puppy", "dog")


def test_a_tag_that_only_held_out_rows_have_is_among_their_targets(tmp_path):
    (tmp_path / "train.csv").write_text("text,tags\none,a\ntwo,b\n")
    (tmp_path / "valid.csv").write_text("text,tags\nthree,a;c\n")
    data = of.LabelledText(tmp_path, labels="tags")
    assert next(iter(data.val_dataloader()))[1].tolist() == [[1, 0, 1]]
    (tmp_path / "valid.csv").write_text("text,tags\nthree,a;d\n")
    later = of.LabelledText(tmp_path)
    later.follow(data.spec)
    with pytest.raises(ValueError, match="no output for 1 tag.*'d'"):
        later.part("val")
