import numpy as np
import pytest
import torch
from helpers import sentences, write_pairs, write_table

import odeformer as of
from odeformer.inputs.tokenizer import Tokenizer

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
    assert isinstance(data._tokens["train"], np.memmap)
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
    with pytest.warns(UserWarning, match=f"Cut {long} of 180 texts .* 20 tokens"):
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
    pairs = sorted(data._pairs["train"] + data._pairs["val"])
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
    assert len(of.ParallelText(tmp_path, target="fr").part("train")) == 54
