import pytest
import tokenizers
from hypothesis import given, strategies as st

import odeformer as of
from odeformer.files import text
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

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


@pytest.mark.parametrize(
    "tokenizer", [Tokenizer.characters([SAMPLE]), Tokenizer.bpe([SAMPLE], 300)]
)
@given(st.text("ab é猫🙂\n\t\0[]END", max_size=30))
def test_a_new_tokenizer_gives_back_any_text_whole_or_streamed(tokenizer, sample):
    ids, stream = tokenizer.encode(sample), tokenizer.stream([])
    assert tokenizer.decode(ids) == sample
    assert "".join(map(stream, ids)) == sample


@pytest.mark.parametrize("make", [Tokenizer.characters, lambda texts: Tokenizer.bpe(texts, 300)])
def test_text_that_spells_a_special_token_stays_text_after_saving(tmp_path, make):
    (tmp_path / "t.json").write_text(make([SAMPLE]).to_json(), encoding="utf-8")
    tokenizer = Tokenizer.stored(tmp_path / "t.json")
    assert not set(tokenizer.encode(SAMPLE)) & set(tokenizer.special_ids)
    assert tokenizer.decode(tokenizer.encode(SAMPLE)) == SAMPLE


def test_char_gives_a_token_for_each_character_however_an_accent_is_stored():
    tokenizer = Tokenizer.characters(["café"])
    assert tokenizer.encode("face\u0301") == tokenizer.encode("facé") == [2, 0, 1, 3]


def test_a_hub_tokenizer_keeps_its_ids_and_loses_its_truncation(tmp_path, monkeypatch):
    words = tokenizers.models.WordLevel({"[UNK]": 0, "[SEP]": 1, "a": 2, "b": 3}, "[UNK]")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.add_special_tokens(["[UNK]", "[SEP]"])
    inner.enable_truncation(2)
    inner.save(str(path := tmp_path / "tokenizer.json"))
    snapshots = {"some/name": tmp_path, "chars": tmp_path / "empty"}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: snapshots[name])
    tokenizer = of.TextCorpus(path, tokenizer="some/name").tokenizer
    assert tokenizer.encode("a b a") == [2, 3, 2]
    assert (tokenizer.end_id, tokenizer.mask_id, tokenizer.vocab_size) == (1, 4, 5)
    with pytest.raises(ValueError, match="'chars' is not char, bpe or a file"):
        of.TextCorpus(path, tokenizer="chars").describe()


@pytest.mark.parametrize("saved", ["utf-16", "utf-8-sig"])
def test_a_byte_order_mark_outranks_the_flag(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes("Größe\n".encode(saved))
    assert text.read_lines(tmp_path / "a.txt", "cp1252") == ["Größe"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_the_advice_on_utf_16_without_a_mark_works(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("Größe\n".encode(encoding))
    with pytest.raises(ValueError, match=f"Give --data.encoding {encoding}"):
        text.read_lines(tmp_path / "a.txt", "utf-8")
    assert text.read_lines(tmp_path / "a.txt", encoding) == ["Größe"]


@pytest.mark.parametrize("saved", ["a b\rc\r", "a\rb\nc\n", "a b\r\r\nc", "a\rb\r\n\ufeffc"])
def test_a_lone_carriage_return_ends_a_line_only_where_nothing_else_does(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved.encode())
    assert text.read_lines(tmp_path / "a.txt", "utf-8") == ["a b", "c"]


def test_bpe_learns_from_text_without_spaces_in_bounded_words():
    sample = "猫が好き" * 2000
    tokenizer = Tokenizer.bpe([sample], 1000)
    ids = tokenizer.encode(sample)
    assert tokenizer.decode(ids) == sample
    assert max(len(tokenizer.decode([n])) for n in ids) <= 64 < len(sample) / len(ids) * 16


def test_a_cut_text_has_the_tokens_of_the_whole():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "a": 1}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    texts = [SAMPLE, "a", ("a" + " " * 900) * 9]
    for tokenizer in (Tokenizer.bpe([SAMPLE], 300), Tokenizer(words)):
        rows = tokenizer.encode_batch(texts)
        assert tokenizer.encode_cut(texts, 5, "right") == [row[:5] for row in rows]
        assert tokenizer.encode_cut(texts, 5, "left") == [row[-5:] for row in rows]
