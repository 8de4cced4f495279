"""What a model's other files say is reproduced, or refused by name."""

import copy
import inspect
import json
import re

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from helpers import command, gap, refusal, write_corpus
from originals import tokenizer_of, write
from PIL import Image

import odeformer as of
from odeformer.errors import UsageError
from odeformer.pretrained import generation, original, pictures
from odeformer.pretrained.families import FAMILIES
from odeformer.tasks.text.tokens.chat import render
from odeformer.tasks.text.tokens.conventions import Conventions
from odeformer.tasks.text.tokens.tokenizer import Tokenizer


def rewrite(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def greedy(folder, text, start=0, **inputs):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = inputs or (tokenizer(text, return_tensors="pt") if text else {})
    ids = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0]
    return tokenizer.decode(ids[start:], skip_special_tokens=True), ids.tolist()


def test_generation_follows_its_config_there_and_back(tmp_path):
    write(first := tmp_path / "first", "LlamaForCausalLM", "bytes")
    texts, path = ["the dog", "a fox jumps", ""], first / "generation_config.json"
    unpenalised = [greedy(first, text)[0] for text in texts]
    rewrite(path, repetition_penalty=0.4, bos_token_id=77, do_sample=True, top_k=1)
    assert [greedy(first, text)[0] for text in texts[:2]] != unpenalised[:2]
    rewrite(path, eos_token_id=[2, greedy(first, texts[0])[1][9]])  # a token that is text
    assert len(greedy(first, texts[0])[1]) <= 10
    wanted = [greedy(first, text)[0] for text in texts]
    command("convert", first, "--out", ours := tmp_path / "ours")
    model = of.load(ours)
    assert model.generate(texts[:2], 10) == wanted[:2]  # top_k=1 makes the draws greedy
    assert model.tokenizer.decode([77]) + model.generate("", 10) == wanted[2]
    assert model.generate(texts[1], 10, top_k=200, seed=0) != wanted[1]
    command("export", ours, "--format", "transformers", "--out", back := tmp_path / "back")
    assert [greedy(back, text)[0] for text in texts] == wanted
    assert of.from_pretrained(back).tokenizer.conventions == model.tokenizer.conventions


def test_a_model_without_a_tokenizer_still_generates_as_its_config_says(tmp_path):
    write(first := tmp_path / "first", "LlamaForCausalLM")
    for file in first.glob("tokenizer*"):
        file.unlink()
    rewrite(first / "generation_config.json", repetition_penalty=0.4, do_sample=False)
    command("convert", first, "--out", ours := tmp_path / "ours")
    command("export", ours, "--format", "transformers", "--out", back := tmp_path / "back")
    ids = torch.tensor([[7, 8, 9]])
    for folder in (first, back):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert torch.equal(of.load(ours).generate(ids, 9), theirs.generate(ids, max_new_tokens=9))
    assert "no tokenizer" in refusal("generate", ours)


def test_chat_gives_the_reply_that_transformers_gives(tmp_path, gpt2):
    write(first := tmp_path / "first", "MistralForCausalLM", "fallback")
    command("convert", first, "--out", ours := tmp_path / "ours")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(first), of.load(ours)
    chat = [{"role": "system", "content": "lazy"}, {"role": "user", "content": "the {{ é }}"}]
    replies = []
    for messages in (chat, chat[1:]):
        asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        replies.append(greedy(first, "", len(asked), input_ids=torch.tensor([asked]))[0])
        assert model.tokenizer.encode(render(messages, model.conventions)) == asked
    assert model.generate([chat, chat[1:]], 10, chat=True) == replies
    flags = ["--chat", "--prompt", chat[1]["content"], "--max_new_tokens", 10]
    assert command("generate", ours, *flags).out == replies[1] + "\n"
    with pytest.raises(UsageError, match="no tools"):
        model.generate([{"role": "tool", "content": ""}], chat=True)
    with pytest.raises(UsageError, match="Messages need chat"):
        model.generate(chat)
    with pytest.raises(UsageError, match="no chat template"):
        of.from_pretrained(gpt2).generate("the", chat=True)


def test_a_chat_template_cannot_reach_python(tmp_path):
    write(tmp_path, "LlamaForCausalLM")
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(UsageError, match="unsafe"):
        of.from_pretrained(tmp_path).generate("the", chat=True)


@pytest.mark.parametrize("kind", ["fallback", "bytes", "words", "pieces"])
def test_streamed_text_is_the_whole_text(kind):
    theirs, random = tokenizer_of(kind), np.random.default_rng(0)
    ours = Tokenizer(copy.deepcopy(theirs.backend_tokenizer), Conventions())
    common = [*ours.encode("the é 東 dog"), 0, 2, len(theirs) + 5]  # with an id past the last
    for _ in range(200):
        ids = np.where(
            random.random(9) < 0.7, random.choice(common, 9), random.choice(ours.vocab_size, 9)
        )
        start, stream = ours.encode("the"), ours.stream(ours.encode("the"))
        pieces = "".join(stream(n) for n in ids.tolist()) + stream.rest()
        assert "the" + pieces == theirs.backend_tokenizer.decode(start + ids.tolist())


def test_a_model_of_our_own_reads_its_prompt_with_a_vocabulary_of_words():
    tokenizer = Tokenizer(copy.deepcopy(tokenizer_of("words").backend_tokenizer))
    model = of.LanguageModeling(tokenizer.vocab_size, 8, dim=8, heads=2, depth=1).model
    model.tokenizer = tokenizer
    ids = model.generate(torch.tensor([tokenizer.encode("the lazy")]), 4, seed=0)
    assert model.generate("the lazy", 4, seed=0) == tokenizer.decode(ids[0])


def test_gaps_are_filled_as_transformers_fills_them(tmp_path):
    theirs = write(tmp_path, "BertForMaskedLM")
    fill = transformers.pipeline("fill-mask", theirs, tokenizer=tokenizer_of("pieces"))
    ours = of.from_pretrained(tmp_path)
    for text in ("the {} dog", "{} jumps over", "a lazy {}"):
        wanted = fill(text.format("<mask>"))[0]["sequence"]
        assert ours.generate([text.format("[MASK]"), text.format("<mask>")]) == [wanted] * 2


def write_sentence_files(folder, pooling, encoder=None, **options):
    steps = ("Transformer", "Pooling", "Normalize")
    modules = [{"type": f"sentence_transformers.models.{step}"} for step in steps]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    rewrite(folder / "1_Pooling/config.json", **pooling)
    rewrite(folder / "sentence_bert_config.json", **encoder or {})
    rewrite(folder / "config_sentence_transformers.json", **options)


@pytest.mark.filterwarnings("ignore:Cut 1 of")
def test_a_sentence_model_reads_its_prompt_and_its_length_there_and_back(tmp_path):
    write(first := tmp_path / "first", "BertModel", "words")
    rewrite(first / "config.json", architectures=["BertForMaskedLM"])  # which it has no weights of
    prompt = {"prompts": {"ask": "quick ", "other": "over "}, "default_prompt_name": "ask"}
    encoder = {"max_seq_length": 5, "do_lower_case": True}
    write_sentence_files(first, {"pooling_mode": ["mean"]}, encoder, **prompt)
    command("convert", first, "--out", ours := tmp_path / "ours")
    command("export", ours, "--format", "transformers", "--out", back := tmp_path / "back")
    wanted = tokenizer_of("words")("quick the lazy dog").input_ids
    for model in (of.load(ours), of.from_pretrained(back)):
        assert model.preprocess("The LAZY dog jumps")[0].tolist() == [wanted]


@pytest.mark.parametrize(
    ("pooling", "encoder", "options", "named"),
    [
        ({"pooling_mode": "max"}, {}, {}, "pooling_mode=max"),
        ({}, {"processing_kwargs": {"text": {"max_length": 4}}}, {}, "processing_kwargs"),
        ({}, {}, {"truncate_dim": 8}, "truncate_dim=8"),
        (
            {"include_prompt": False},
            {},
            {"prompts": {"a": "b"}, "default_prompt_name": "a"},
            "incl",
        ),
    ],
)
def test_a_sentence_option_that_we_cannot_reproduce_is_named(
    tmp_path, pooling, encoder, options, named
):
    write(tmp_path, "BertModel")
    write_sentence_files(tmp_path, {"pooling_mode": "mean"} | pooling, encoder, **options)
    with pytest.raises(UsageError, match=named):
        of.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore:Cut 1 of")
def test_a_long_text_is_cut_where_and_on_the_side_that_its_tokenizer_says(tmp_path):
    write(first := tmp_path / "first", "BertForSequenceClassification")
    rewrite(first / "tokenizer_config.json", truncation_side="left", model_max_length=4)
    command("convert", first, "--out", ours := tmp_path / "ours")
    command("export", ours, "--format", "transformers", "--out", back := tmp_path / "back")
    text, wanted = "the quick brown fox", tokenizer_of("pieces")("brown fox").input_ids
    assert of.load(ours).preprocess(text)[0].tolist() == [wanted]
    assert (
        transformers.AutoTokenizer.from_pretrained(back)(text, truncation=True).input_ids == wanted
    )
    data = of.TextCorpus(first / "config.json", context=6)
    data.follow(of.load(ours).spec, trained=False)
    assert data.spec.tokenizer.conventions.longest == 6  # once it is tuned on more


@pytest.mark.parametrize(
    ("rope", "longest"), [({}, 8), ({"rope_type": "yarn", "factor": 3.0, "finetuned": True}, 24)]
)
def test_rotary_positions_reach_as_far_as_the_originals(tmp_path, rope, longest):
    theirs = write(tmp_path, "LlamaForCausalLM", max_position_embeddings=8, rope_parameters=rope)
    ours, ids = of.from_pretrained(tmp_path), torch.randint(5, 99, (1, 30))
    assert gap(ours(ids), theirs(ids).logits) < 1e-5
    assert ours.longest == longest


def test_tuning_on_longer_texts_keeps_a_sliding_window(tmp_path):
    theirs = write(first := tmp_path / "first", "MistralForCausalLM", sliding_window=4)
    command("convert", first, "--out", ours := tmp_path / "ours")
    flags = ["--data.path", write_corpus(tmp_path / "book.txt"), "--data.context", 16]
    flags += ["--model.lr", 1e-9, "--trainer.max_steps", 1, "--trainer.limit_val_batches", 1]
    command("fit", "--init", ours, *flags, "--out", run := tmp_path / "run")
    ids = torch.randint(5, 99, (1, 20))
    assert gap(of.load(run)(ids), theirs(ids).logits) < 1e-4


@pytest.mark.parametrize("mode", [None, "mean_tokens", "cls_token"])
def test_a_bare_encoder_embeds_as_its_files_say(tmp_path, monkeypatch, mode):
    monkeypatch.chdir(tmp_path)
    theirs, texts = write(first := tmp_path / "first", "BertModel"), ["the lazy dog", "fox"]
    if mode:
        write_sentence_files(first, {f"pooling_mode_{mode}": True})
    command("convert", "first", "--out", "ours")
    command("embed", "ours", *texts, "--out", "vectors.npy")
    states = [theirs(**tokenizer_of("pieces")(text, return_tensors="pt"))[0][0] for text in texts]
    wanted = torch.stack([each[0] if mode == "cls_token" else each.mean(0) for each in states])
    found = torch.from_numpy(np.load("vectors.npy"))
    assert gap(found, F.normalize(wanted) if mode else wanted) < 1e-5
    assert "without a head" in refusal("predict", "ours", "fox")


@pytest.mark.parametrize("architecture", ["ViTForImageClassification", "Dinov2Model"])
def test_weights_under_their_names_in_memory_and_a_nested_processor(tmp_path, architecture):
    options = {"use_swiglu_ffn": True} if "Dino" in architecture else {}
    theirs = write(tmp_path, architecture, {"image_mean": [0.9, 0.1, 0.3]}, **options)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    flat = tmp_path / "preprocessor_config.json"
    rewrite(tmp_path / "processor_config.json", image_processor=json.loads(flat.read_text()))
    flat.unlink()
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 33, 3), np.uint8))
    image.save(picture := tmp_path / "wide.png")
    ours = of.from_pretrained(tmp_path)
    assert (
        gap(ours(ours.preprocess([picture])), theirs(**processor(image, return_tensors="pt"))[0])
        < 1e-5
    )


@pytest.mark.parametrize(
    ("architecture", "file", "changes", "named"),
    [
        ("LlamaForCausalLM", "config", {"is_causal": False}, "is_causal=False"),
        ("GPT2LMHeadModel", "config", {"is_causal": False}, "is_causal=False"),
        ("LlamaForCausalLM", "config", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        (
            "LlamaForCausalLM",
            "config",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "dynamic",
        ),
        ("LlamaForCausalLM", "config", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            "Qwen2ForCausalLM",
            "config",
            {
                "use_sliding_window": True,
                "sliding_window": 4,
                "max_window_layers": 1,
                "layer_types": None,
            },
            "sliding_window=4",
        ),
        ("LlamaForCausalLM", "generation_config", {"num_beams": 4}, "num_beams=4"),
        ("LlamaForCausalLM", "generation_config", {"suppress_tokens": [7]}, "suppress_tokens"),
        ("LlamaForCausalLM", "tokenizer_config", {"split_special_tokens": True}, "split_special"),
        ("BertModel", "config", {"is_decoder": True}, "is_decoder=True"),
        ("BertModel", "config", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("BertModel", "config", {"architectures": ["BertForTokenClassification"]}, "ForToken"),
        ("Dinov2Model", "preprocessor_config", {"do_center_crop": False}, "size="),
        ("Dinov2Model", "preprocessor_config", {"crop_size": 20}, "do_center_crop"),
    ],
)
def test_an_option_that_we_cannot_reproduce_is_named(tmp_path, architecture, file, changes, named):
    write(tmp_path, architecture)
    rewrite(tmp_path / f"{file}.json", **changes)
    with pytest.raises(UsageError, match=named):
        of.from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_option_that_transformers_declares_or_reads_has_its_entry(kind):
    config = transformers.AutoConfig.for_model(kind)
    source = inspect.getsource(inspect.getmodule(transformers.MODEL_MAPPING[type(config)]))
    read = re.findall(r'config(?:\.|, ")([a-z_]+)\b(?!\()', source)
    options = original.OPTIONS | FAMILIES[kind].options
    assert {name for name in [*config.to_dict(), *read] if not options.knows(name)} == set()


def test_so_has_each_option_of_generation_and_of_an_image_processor():
    assert all(map(generation.OPTIONS.knows, transformers.GenerationConfig().to_dict()))
    declared = transformers.BitImageProcessor.valid_kwargs.__annotations__
    assert all(map(pictures.OPTIONS.knows, declared))


def test_a_new_option_of_transformers_is_refused_but_not_one_that_it_never_reads(
    tmp_path, monkeypatch
):
    write(tmp_path, "LlamaForCausalLM")
    rewrite(tmp_path / "config.json", logit_scale=2, attn_implementation="some/kernel")
    rewrite(tmp_path / "generation_config.json", logit_scale=2)
    of.from_pretrained(tmp_path)
    to_dict = transformers.LlamaConfig.to_dict
    monkeypatch.setattr(
        transformers.LlamaConfig, "to_dict", lambda config: {"logit_scale": 1} | to_dict(config)
    )
    with pytest.raises(UsageError, match="logit_scale=2"):
        of.from_pretrained(tmp_path)


def test_without_a_network_the_message_says_so(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    write(tmp_path, "LlamaForCausalLM")
    (tmp_path / "model.safetensors").unlink()  # as a cache that holds part of the model
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    for download in (offline, lambda *args, **kwargs: tmp_path):
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        with pytest.raises(FileNotFoundError, match="cannot be reached.*network") as error:
            of.from_pretrained("lab/model")
        assert "pickle" not in str(error.value)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *a, **k: ["pytorch_model.bin"])
    with pytest.raises(FileNotFoundError, match="pickle"):
        of.from_pretrained("lab/model")


def test_from_the_hub_come_the_shards_that_the_index_names_and_no_others(tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        names = [path.name for path in repo.iterdir()]
        for file in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (cache / file).write_bytes((repo / file).read_bytes())
        return cache

    (repo := tmp_path / "repo").mkdir(), (cache := tmp_path / "cache").mkdir()
    write(repo, "GPT2LMHeadModel")
    wanted, weights = of.from_pretrained(repo), repo / "model.safetensors"
    shards = dict.fromkeys(safetensors.torch.load_file(weights), "part[1].safetensors")
    weights.rename(repo / "part[1].safetensors")
    (repo / "model-old.safetensors").touch()
    rewrite(index := repo / "model.safetensors.index.json", metadata={}, weight_map=shards)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(of.from_pretrained("lab/model")(ids), wanted(ids))
    assert not (cache / "model-old.safetensors").exists()
    rewrite(index, weight_map=dict.fromkeys(shards, "part.bin"))
    with pytest.raises(UsageError, match="names part.bin"):
        of.from_pretrained("lab/model")


def test_a_long_context_is_kept_but_not_filled_by_default(tmp_path):
    write(tmp_path, "LlamaForCausalLM", max_position_embeddings=8192)
    spec, book = of.from_pretrained(tmp_path).spec, write_corpus(tmp_path / "book.txt")
    for given, used in ((None, 1024), (2048, 2048)):
        data = of.TextCorpus(book, context=given)
        data.follow(spec, trained=False)
        assert (data.context, data.spec.context) == (used, 8192)
