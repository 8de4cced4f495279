import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from odeformer.inputs import text
from odeformer.inputs.tokenizer import Tokenizer

SAMPLE = "Größe matters,  said the 猫.\n\nThe end [END] of [MASK] it all\n" * 20


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (SAMPLE.encode("utf-8-sig"), "UTF8"),
        (SAMPLE.replace("\n", "\r\n").encode(), "utf-8"),
        (SAMPLE.replace("\n", "\r").encode(), "utf-8"),
        (SAMPLE.encode("utf-16"), "utf-16"),
    ],
    ids=["mark", "windows", "old mac", "utf-16"],
)
def test_a_mark_or_other_line_ends_give_the_same_text(tmp_path, saved, encoding):
    (tmp_path / "a.txt").write_bytes(saved)
    assert "".join(text.pieces(tmp_path / "a.txt", encoding)) == SAMPLE


def test_a_wrong_encoding_names_the_file_and_the_flag(tmp_path):
    (tmp_path / "old.txt").write_bytes("Größe".encode("cp1252"))
    with pytest.raises(ValueError, match="old.txt is not UTF-8.*--data.encoding"):
        text.read_lines(tmp_path / "old.txt", "utf-8")
    with pytest.raises(ValueError, match="--data.encoding ansi-x is unknown"):
        text.read_lines(tmp_path / "old.txt", "ansi-x")


@pytest.mark.parametrize(("start", "stop"), [(0, None), (0, 333), (333, None), (70, 71)])
def test_pieces_are_tokenized_as_the_whole_text_would_be(tmp_path, monkeypatch, start, stop):
    monkeypatch.setattr(text, "_PIECE", 32)
    (tmp_path / "a.txt").write_text(SAMPLE, encoding="utf-8")
    pieces = list(text.pieces(tmp_path / "a.txt", "utf-8", start, stop))
    tokenizer = Tokenizer.bpe([SAMPLE], 400)
    assert max(map(len, pieces)) <= 64
    got = [n for ids in tokenizer.encode_batch(pieces) for n in ids]
    assert got == tokenizer.encode(SAMPLE[start:stop])


@given(st.text("ab é猫🙂\n\t[]END", max_size=30))
def test_bpe_gives_back_any_text_whole_or_streamed(sample):
    tokenizer = Tokenizer.bpe([SAMPLE], 300)
    ids = tokenizer.encode(sample)
    assert tokenizer.decode(ids) == sample
    assert "".join(map(tokenizer.decoder([]), ids)) == sample


@pytest.mark.parametrize("make", [Tokenizer.characters, lambda texts: Tokenizer.bpe(texts, 300)])
def test_text_that_spells_a_special_token_stays_text_after_saving(tmp_path, make):
    (tmp_path / "t.json").write_text(make([SAMPLE]).to_json(), encoding="utf-8")
    tokenizer = Tokenizer.named(str(tmp_path / "t.json"))
    assert not set(tokenizer.encode(SAMPLE)) & set(tokenizer.special_ids)
    assert tokenizer.decode(tokenizer.encode(SAMPLE)) == SAMPLE


def test_char_gives_a_token_for_each_character_however_an_accent_is_stored():
    tokenizer = Tokenizer.characters(["café"])
    assert tokenizer.encode("face\u0301") == tokenizer.encode("facé") == [2, 0, 1, 3]
    assert tokenizer.unknown("cab!") == ["!", "b"]


def test_a_hub_tokenizer_keeps_its_ids_and_loses_its_truncation(monkeypatch):
    words = tokenizers.models.WordLevel({"[UNK]": 0, "[SEP]": 1, "a": 2, "b": 3}, "[UNK]")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.add_special_tokens(["[UNK]", "[SEP]"])
    inner.enable_truncation(2)
    monkeypatch.setattr(tokenizers.Tokenizer, "from_pretrained", {"some/name": inner}.__getitem__)
    tokenizer = Tokenizer.named("some/name")
    assert tokenizer.encode("a b a") == [2, 3, 2]
    assert (tokenizer.end_id, tokenizer.mask_id, tokenizer.vocab_size) == (1, 4, 5)
    with pytest.raises(ValueError, match="'chars' is not char, bpe or a file"):
        Tokenizer.named("chars")
