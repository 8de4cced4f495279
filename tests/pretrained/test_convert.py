"""transformers itself is the oracle."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import command, gap, refusal
from originals import write_gpt2, write_vit
from PIL import Image

import odeformer as of


@pytest.fixture
def copy(gpt2, tmp_path):
    return shutil.copytree(gpt2, tmp_path / "copy")


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reweigh(folder, change):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(weights)
    safetensors.torch.save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    "options", [{}, {"activation_function": "relu", "n_inner": 21, "layer_norm_epsilon": 0.1}]
)
def test_gpt2_gives_the_same_logits_and_greedy_text(tmp_path, options):
    theirs = write_gpt2(folder := tmp_path / "gpt2", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    of.from_pretrained(folder).save_pretrained(tmp_path / "ours")
    ours = of.from_pretrained(tmp_path / "ours")
    assert not ours.training
    for text in ("the lazy fox", " Café,  東京\n"):
        inputs = tokenizer(text, return_tensors="pt")
        assert (
            gap(ours(torch.tensor([ours.tokenizer.encode(text)])), theirs(**inputs).logits) < 1e-5
        )
        ids = theirs.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
        wanted = tokenizer.decode(ids, skip_special_tokens=True)
        assert ours.generate(text, 12, temperature=0) == wanted


@pytest.mark.parametrize(
    ("options", "processing"),
    [
        ({}, {}),
        ({"qkv_bias": False}, {"resample": 3, "image_mean": [0.1, 0.4, 0.7], "image_std": 0.3}),
        ({"layer_norm_eps": 0.1}, {"do_normalize": False}),
    ],
)
def test_vit_gives_the_same_logits_from_a_picture_file(tmp_path, options, processing):
    theirs = write_vit(folder := tmp_path / "vit", processing, **options)
    pixels = np.random.default_rng(0).integers(0, 256, (23, 41, 3), np.uint8)
    Image.fromarray(pixels).save(picture := tmp_path / "wide.png")
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    wanted = theirs(**processor(Image.open(picture), return_tensors="pt")).logits
    of.from_pretrained(folder).save_pretrained(tmp_path / "ours")
    ours = of.load(tmp_path / "ours")
    assert gap(ours(ours.preprocess([picture])), wanted) < 1e-4
    assert ours.classes == ["down", "across"]


def test_shards_in_half_precision_convert(tmp_path):
    theirs = write_gpt2(folder := tmp_path / "gpt2").half()
    (folder / "model.safetensors").unlink()
    theirs.save_pretrained(folder, max_shard_size="10KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    ids = torch.tensor([[5, 6, 7]])
    assert gap(of.from_pretrained(folder)(ids), theirs.float()(ids).logits) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ({"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForTokenClassification"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"activation_function": "mish"}, "activation_function=mish"),
        ({"auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ({"n_layer": 5}, "12 missing, such as h.4"),
        ({"n_layer": 3}, "extra, such as h.3"),
        ({"n_embd": 8}, "the config calls for"),
    ],
)
def test_what_we_cannot_reproduce_is_refused_by_name(copy, tmp_path, changes, message):
    rewrite(copy / "config.json", **changes)
    assert message in refusal("convert", copy, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_odd_weights_are_read_as_transformers_reads_them(copy, tmp_path):
    def change(weights):
        weights["lm_head.weight"] = weights["transformer.wte.weight"].flip(0)  # though it is tied
        weights["v_head.weight"] = torch.ones(1, 16)
        weights["transformer.h.0.attn.masked_bias"] = torch.ones(())

    reweigh(copy, change)
    command("convert", copy, "--out", ours := tmp_path / "ours")
    command("export", ours, "--format", "transformers", "--out", back := tmp_path / "back")
    ids = torch.tensor([[5, 6, 7]])
    for folder in (copy, back):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert gap(of.load(ours)(ids), theirs(ids).logits) < 1e-5


def test_an_adapter_beside_the_weights_is_not_passed_over(copy):
    (copy / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="adapter_config.json"):
        of.from_pretrained(copy)


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json", "config.json"])
def test_a_fault_of_the_disk_keeps_its_cause(copy, name):
    (copy / name).unlink()
    (copy / name).mkdir()
    with pytest.raises((IsADirectoryError, PermissionError), match=name):
        of.from_pretrained(copy)


def test_without_its_processor_a_model_takes_tensors_but_guesses_at_no_picture(vit, tmp_path):
    folder = shutil.copytree(vit, tmp_path / "vit", ignore=shutil.ignore_patterns("preproc*"))
    command("convert", folder, "--out", ours := tmp_path / "ours")
    pixels = torch.rand(1, 3, 16, 16)
    assert torch.equal(of.load(ours)(pixels), of.from_pretrained(vit)(pixels))
    Image.new("RGB", (16, 16)).save(picture := tmp_path / "black.png")
    assert "preprocessor_config.json" in refusal("predict", ours, picture)


def test_a_crop_to_another_size_is_refused(vit, tmp_path):
    folder = shutil.copytree(vit, tmp_path / "vit")
    rewrite(folder / "preprocessor_config.json", do_center_crop=True, crop_size=8)
    with pytest.raises(ValueError, match="do_center_crop"):
        of.from_pretrained(folder)


def test_cut_off_weights_and_pickles_are_refused(copy):
    path = copy / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut off"):
        of.from_pretrained(copy)
    path.rename(copy / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        of.from_pretrained(copy)


def test_convert_overwrites_no_model(gpt2, copy):
    assert "already holds" in refusal("convert", gpt2, "--out", copy)
