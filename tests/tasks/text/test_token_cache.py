import pickle

import pytest
import torch
from helpers import write_corpus, write_pairs, write_table

import odeformer as of

DAMAGE = {
    "cut": lambda content: content[: len(content) // 4 * 2],
    "odd": lambda content: content[:-1],
    "empty": lambda content: b"",
    "zeros": lambda content: bytes(12),
    "hole": lambda content: content[:20] + bytes(20) + content[40:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_made_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    corpus = write_corpus(tmp_path / "corpus.txt")

    def held_out():
        data = of.TextCorpus(str(corpus), context=8)
        ids = torch.cat(list(data.val_dataloader()))[:, 1:].flatten()
        return data.tokenizer.decode(ids[ids >= 0].tolist())

    held_out()
    for path in (tmp_path / "odeformer").iterdir():
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    text = corpus.read_text()
    assert held_out() == text[len(text) * 9 // 10 + 1 :]


@pytest.mark.parametrize(
    ("kind", "write"),
    [("TextCorpus", write_corpus), ("LabelledText", write_table), ("ParallelText", write_pairs)],
)
def test_text_data_can_be_sent_to_another_process(kind, write, tmp_path):
    data = getattr(of, kind)(str(write(tmp_path / "data.csv")), tokenizer="char")
    data.describe()
    copy = pickle.loads(pickle.dumps(data))
    assert str(next(iter(copy.val_dataloader()))) == str(next(iter(data.val_dataloader())))
    assert copy.tokenizer.encode("[END]") == data.tokenizer.encode("[END]")
