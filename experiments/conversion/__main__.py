"""Convert published models, and compare each with transformers on raw texts or pictures.

python -m experiments.conversion [NAME...]
"""

import sys
from pathlib import Path
from typing import Any

import sklearn.datasets
import torch
import transformers
from PIL import Image

import odeformer as of
from experiments.tables import Row, publish

MODELS = (
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/roberta-base",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
)
TEXTS = ["The capital of France is", " Café owners in 東京 said:\n\n  “No.” 1 + 1 ="]
GAP = "The capital of France is {}."
PICTURES = sorted(Path(sklearn.datasets.__file__).with_name("images").glob("*.jpg"))


def outputs(name: str, pictures: bool) -> tuple[Any, torch.Tensor]:
    """The model in transformers, and its logits or states for a padded batch, without padding."""
    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    if pictures:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return model, model(**processor([Image.open(p) for p in PICTURES], return_tensors="pt"))[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    found = model(**inputs)[0]
    return model, found[inputs["attention_mask"].bool()] if found.ndim == 3 else found


def same_text(name: str, ours: Any, theirs: Any) -> bool:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def greedy(inputs: Any, start: int = 0) -> str:
        ids = theirs.generate(**inputs, max_new_tokens=30, do_sample=False)[0]
        return tokenizer.decode(ids[start:], skip_special_tokens=True)

    wanted = [greedy(tokenizer(text, return_tensors="pt")) for text in TEXTS]
    found = ours.generate(TEXTS, 30, temperature=0)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": "What is an ODE?"}]
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        wanted.append(greedy(asked, asked["input_ids"].shape[1]))
        found.append(ours.generate(chat, 30, chat=True))
    return found == wanted


def same_gap(name: str, ours: Any, theirs: Any) -> bool:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    fill = transformers.pipeline("fill-mask", theirs, tokenizer=tokenizer)
    wanted = fill(GAP.format(tokenizer.mask_token))[0]["sequence"]
    return ours.generate(GAP.format("[MASK]")) == wanted


def compare(name: str) -> Row:
    ours = of.from_pretrained(name)
    pictures = ours.preprocessing is not None
    theirs, wanted = outputs(name, pictures)
    if pictures:
        found = ours(ours.preprocess(PICTURES))
    else:
        ids, mask = ours.preprocess(TEXTS)
        found = ours(ids, mask)
        found = found[mask] if found.ndim == 3 else found
    same: bool | str = ""
    if ours.classes:
        labels = [theirs.config.id2label[n] for n in wanted.argmax(1).tolist()]
        same = [ours.classes[n] for n in found.argmax(1)] == labels
    elif hasattr(ours, "generate"):
        same = (same_text if ours.encoder.causal else same_gap)(name, ours, theirs)
    row = {"model": name, "largest_difference": float((found - wanted).abs().max())}
    return row | {"same_answers": same}


if __name__ == "__main__":
    with torch.no_grad():
        if sys.argv[1:]:
            for name in sys.argv[1:]:
                print(compare(name), flush=True)
        else:
            publish(Path(__file__).with_name("results.csv"), [*map(compare, MODELS)])
