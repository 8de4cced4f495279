"""Each family against transformers, from raw input, and again after the way back."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from helpers import command, gap, refusal, write_photos, write_table
from originals import write
from PIL import Image

import odeformer as of

TEXTS = ["the lazy fox jumps over the dog", " Quick,  café\n", "dog"]
FIRST = {"original_max_position_embeddings": 16, "rope_theta": 50.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
UNTIED, THREE = {"tie_word_embeddings": False}, {"num_labels": 3}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}
CASES = [
    ("GPT2LMHeadModel", None, UNTIED),
    ("GPT2ForSequenceClassification", None, THREE),
    ("LlamaForCausalLM", "fallback", {"rope_parameters": LLAMA3 | FIRST, "head_dim": 12}),
    ("LlamaForCausalLM", "words", {"attention_bias": True, "tie_word_embeddings": True}),
    ("LlamaForSequenceClassification", None, {"mlp_bias": True, **THREE}),
    ("LlamaModel", None, {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    ("MistralForCausalLM", "words", {"sliding_window": 3, "rms_norm_eps": 0.1}),
    ("Qwen2ForCausalLM", None, SLIDING),
    ("Qwen3ForCausalLM", None, {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **FIRST}}),
    ("BertForMaskedLM", None, {"hidden_act": "relu", "layer_norm_eps": 0.1}),
    ("BertForMaskedLM", None, UNTIED),
    ("BertForSequenceClassification", None, {"num_labels": 1}),
    ("BertModel", None, {}),
    ("RobertaForMaskedLM", None, {"hidden_act": "relu"}),
    ("RobertaForSequenceClassification", None, {"problem_type": "multi_label_classification"}),
    ("XLMRobertaModel", None, {}),
    ("DistilBertForMaskedLM", None, {"sinusoidal_pos_embds": True}),
    ("DistilBertForSequenceClassification", None, THREE),
    ("ViTForImageClassification", {"size": {"height": 21, "width": 18}}, {"qkv_bias": False}),
    ("ViTModel", {}, {"pooler_output_size": 6}),
    ("Dinov2Model", {"crop_size": {"height": 12, "width": 12}}, {}),
    ("Dinov2ForImageClassification", {}, {"use_swiglu_ffn": True, **THREE}),
]
SHORT = ["--trainer.limit_val_batches", 1, "--trainer.accelerator", "cpu", "--trainer.max_steps", 2]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for n, shape in enumerate([(23, 41, 3), (16, 16, 3), (30, 11, 3)]):
        Image.fromarray(random.integers(0, 256, shape, np.uint8)).save(folder / f"{n}.png")
    return sorted(folder.iterdir())


@torch.no_grad()
def assert_same(ours, folder, pictures):
    """Returns the model as transformers reads it from the folder."""
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    theirs, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    if ours.preprocessing:
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        wanted = theirs(**processor([Image.open(p) for p in pictures], return_tensors="pt"))[0]
        found = ours(ours.preprocess(pictures))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
        ids, mask = ours.preprocess(TEXTS)
        assert torch.equal(ids[mask], inputs["input_ids"][inputs["attention_mask"].bool()])
        wanted, found = theirs(**inputs)[0], ours(ids, mask)
        wanted, found = (wanted[mask], found[mask]) if found.ndim == 3 else (wanted, found)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    if theirs.can_generate():
        inputs = tokenizer(TEXTS[0], return_tensors="pt")
        ids = theirs.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
        wanted = tokenizer.decode(ids, skip_special_tokens=True)
        assert ours.generate(TEXTS[0], 12, temperature=0) == wanted
    return theirs


@pytest.mark.filterwarnings("error::UserWarning:odeformer")
@pytest.mark.parametrize(("architecture", "reading", "options"), CASES, ids=[c[0] for c in CASES])
def test_the_same_results_there_and_back(tmp_path, pictures, architecture, reading, options):
    first = write(tmp_path / "first", architecture, reading, **options)
    of.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "ours")
    ours = pickle.loads(pickle.dumps(of.load(tmp_path / "ours")))
    assert_same(ours, tmp_path / "first", pictures)
    command("export", tmp_path / "ours", "--format", "transformers", "--out", tmp_path / "back")
    back = assert_same(ours, tmp_path / "back", pictures)
    assert type(back) is type(first)
    assert back.config.id2label == first.config.id2label
    for name, weight in back.state_dict().items():  # those that we never read, too
        if "position_embeddings" not in name and not name.endswith("predictions.bias"):
            assert torch.equal(weight, first.state_dict()[name]), name


@pytest.mark.parametrize(
    ("architecture", "flags", "becomes"),
    [
        ("DistilBertForMaskedLM", ["--model", "TextClassification"], "DistilBertForSequenceC"),
        ("BertModel", ["--data.labels", "numbers"], "BertForSequenceC"),
        ("Qwen2ForCausalLM", ["--model", "TextClassification"], "Qwen2ForSequenceC"),
        ("Dinov2Model", [], "Dinov2ForImageC"),
    ],
)
def test_a_tuned_classifier_goes_back(
    tmp_path, monkeypatch, pictures, architecture, flags, becomes
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "first", architecture)
    command("convert", "first", "--out", "ours")
    if architecture == "Dinov2Model":
        data = ["--data.path", write_photos(tmp_path / "photos")]
    else:
        table = write_table(tmp_path / "table.csv")
        if "numbers" in flags:
            table.write_text(table.read_text().replace(",dog", ",7.5").replace(",other", ",20"))
        data = ["--data", "LabelledText", "--data.path", table]
    command("fit", "--init", "ours", *data, *flags, *SHORT, "--model.lr", 0.01, "--out", "run")
    command("export", "run", "--format", "transformers", "--out", "back")
    tuned = of.load("run")
    assert gap(*[m.encoder.blocks[0].mlp.up.weight for m in (tuned, of.load("ours"))]) > 1e-3
    back = assert_same(tuned, "back", pictures)
    assert type(back).__name__.startswith(becomes)
    assert list(back.config.id2label.values()) == tuned.classes


def test_a_conversion_of_format_2_goes_back(gpt2, vit, tmp_path, pictures):
    for first in (gpt2, vit):
        model, ours, back = of.from_pretrained(first), tmp_path / first.name, tmp_path / "back"
        model.save_pretrained(ours)
        stored = json.loads((ours / "config.json").read_text())
        del stored["origin"], stored["conventions"]
        stored |= {"format_version": 2, "stop_ids": [0] if model.tokenizer else None}
        (ours / "config.json").write_text(json.dumps(stored))
        command("export", ours, "--format", "transformers", "--out", back / first.name)
        again = of.from_pretrained(back / first.name)
        assert again.settings == model.settings
        assert again.preprocessing == model.preprocessing
        assert all(torch.equal(w, again.state_dict()[n]) for n, w in model.state_dict().items())
    assert of.from_pretrained(back / "gpt2").conventions.stop_ids == [0]


def test_a_conversion_of_format_4_keeps_its_conventions(tmp_path):
    write(tmp_path / "first", "MistralForCausalLM", sliding_window=4)
    model = of.from_pretrained(tmp_path / "first")
    model.save_pretrained(ours := tmp_path / "ours")
    stored = json.loads((ours / "config.json").read_text())
    stored |= {"format_version": 4, "stop_ids": stored["conventions"].pop("stop_ids")}
    del stored["conventions"]["longest"], stored["settings"]["sliding"]
    (ours / "config.json").write_text(json.dumps(stored))
    assert of.load(ours).conventions == model.conventions
    assert (of.load(ours).window, of.load(ours).longest) == (4, 64)


def test_what_transformers_cannot_hold_does_not_go_back(gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    back = ["--format", "transformers", "--out", "back"]
    whole = of.from_pretrained(gpt2)
    whole.save_pretrained("whole")
    of.from_pretrained(gpt2, weight_sets=2).save_pretrained("folded")
    of.LanguageModeling(9, 8, dim=8, heads=2, depth=1).model.save_pretrained("own")
    timed = type(whole)(**whole.settings | {"time_conditioning": True})
    timed.origin = whole.origin
    timed.save_pretrained("timed")
    assert "is folded" in refusal("export", "folded", *back)
    assert "odeformer convert made" in refusal("export", "own", *back)
    assert "time_conditioning=True" in refusal("export", "timed", *back)
    assert "--solver.steps 4" in refusal("export", "whole", *back, "--solver.method", "rk4")
    assert "new or empty" in refusal("export", "whole", *back[:-1], "folded")
    assert not (tmp_path / "back").exists()
