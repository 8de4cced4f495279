"""No symbol vanishes: it is spelled, or the text is refused."""

import pytest
from helpers import TINY, command, refusal, write_corpus
from originals import write
from vocabularies import only_characters, only_pieces, only_words

import odeformer as of
from odeformer.errors import UsageError
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

ENGLISH, RUSSIAN = "the lazy dog\n", "ленивый пёс\n"
SMALL = {"dim": 8, "heads": 2, "depth": 1}


def model_of(task, **settings):
    tokenizer = Tokenizer(only_characters(ENGLISH))
    model = task(vocab_size=tokenizer.vocab_size, context=16, **SMALL, **settings).model
    model.tokenizer = tokenizer
    return model


@pytest.mark.parametrize(
    "inner",
    [
        only_characters(ENGLISH),
        only_characters(ENGLISH, unknown=None),
        only_words(ENGLISH),
        only_pieces(ENGLISH),
    ],
    ids=["characters", "no unknown token", "words", "unigram"],
)
def test_each_kind_of_tokenizer_names_what_it_cannot_spell(inner):
    tokenizer = Tokenizer(inner)
    assert tokenizer.unknown(ENGLISH) == []
    assert tokenizer.unknown("the ж dog") == ["ж"]
    with pytest.raises(UsageError, match="cannot spell 1 of .*'ж'"):
        tokenizer.encode("the ж dog")


def test_a_text_may_hold_the_unknown_token_itself():
    assert Tokenizer(only_words(ENGLISH)).encode("dog <unk>") == [1, 0]


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        (of.LanguageModeling, {}, ["generate", "--prompt", "the ж"]),
        (of.MaskedLanguageModeling, {}, ["generate", "--prompt", "ж [MASK]"]),
        (of.Translation, {}, ["translate", "the", "ж"]),
        (of.TextClassification, {"num_classes": 2}, ["predict", "the ж"]),
        (of.LanguageModeling, {}, ["embed", "the ж", "--out", "vectors.npy"]),
    ],
)
def test_no_command_answers_a_text_that_it_cannot_read(
    tmp_path, monkeypatch, task, settings, words
):
    monkeypatch.chdir(tmp_path)
    model_of(task, **settings).save_pretrained("run")
    assert "'ж'" in refusal(words[0], "run", *words[1:])


@pytest.mark.parametrize("kind", [of.TextCorpus, of.LabelledText, of.ParallelText])
def test_only_a_runs_own_data_may_hold_what_its_model_cannot_read(tmp_path, kind):
    lines = [f"{'the ' * n}dog" for n in range(30)]
    files = {
        of.TextCorpus: {"train.txt": [line + " ж" for line in lines]},
        of.LabelledText: {"train.csv": ["text,label", *[f"{x} ж,{len(x) % 8}" for x in lines]]},
        of.ParallelText: {"train.src": lines, "train.tgt": [line + " ж" for line in lines]},
    }
    for name, rows in files[kind].items():
        (tmp_path / name).write_text("\n".join(rows), "utf-8")
    data = kind(tmp_path, context=200)
    for trained in (False, True):
        data.follow(model_of(of.LanguageModeling).spec, trained=trained)
        with pytest.raises(UsageError, match="'ж'"):
            data.train_dataloader()
    data.resumed_saw = {}
    assert len(data.train_dataloader()) > 0


def test_a_character_model_learns_another_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ru.txt").write_text(RUSSIAN * 200, "utf-8")
    first = ["--model", "LanguageModeling", "--data", "TextCorpus", *TINY, "--data.context", 16]
    first += ["--data.path", write_corpus(tmp_path / "en.txt"), "--trainer.max_steps", 1]
    command("fit", *first, "--out", "en")
    second = ["--data.path", "ru.txt", "--trainer.max_steps", 100, "--model.lr", 0.02]
    command("fit", "--init", "en", *second, "--out", "ru")
    assert of.load("ru").generate("лени", 13, temperature=0) == RUSSIAN.strip()


def test_a_converted_model_is_tuned_only_on_text_that_it_mostly_spells(tmp_path):
    write(tmp_path / "bert", "BertForMaskedLM")
    model = of.from_pretrained(tmp_path / "bert")

    def describe(text):
        (tmp_path / "book.txt").write_text(text * 30, "utf-8")
        data = of.TextCorpus(tmp_path / "book.txt", context=8)
        data.follow(model.spec, trained=False)
        return data.describe()

    assert describe(ENGLISH * 30 + "🙂\n")["vocab_size"] == model.config.vocab_size
    with pytest.raises(UsageError, match="'ленивый'"):
        describe(ENGLISH + RUSSIAN)
    with pytest.raises(UsageError, match="'🙂'"):  # which the filled text would lack
        model.generate("the 🙂 [MASK]")


def test_a_flag_of_the_tokenizer_acts_or_is_refused(tmp_path):
    book, earlier = write_corpus(tmp_path / "book.txt"), model_of(of.LanguageModeling).spec
    with pytest.raises(UsageError, match="--data.vocab_size"):
        of.TextCorpus(book, vocab_size=300).describe()
    assert of.TextCorpus(book, "bpe", vocab_size=260).describe()["vocab_size"] == 260
    of.TextCorpus(book, "char").follow(earlier, trained=False)
    with pytest.raises(UsageError, match="Leave --data.tokenizer out"):
        of.TextCorpus(book, "bpe").follow(earlier, trained=False)
