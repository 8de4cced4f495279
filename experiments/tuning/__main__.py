"""Adapters of rank 8 on SmolLM2-135M: `odeformer fit` against a loop in transformers and PEFT.

    python -m experiments.tuning input.txt

Each side, in a process of its own on one thread, loads the model, makes four updates on 512 tokens
with checkpointing, and stores the merged model. It needs `pip install peft`.
"""

import argparse
import tempfile
from pathlib import Path

import torch

from experiments.measure import in_new_process, peak_megabytes
from experiments.tables import Row, publish

NAME, RANK, TOKENS, UPDATES = "HuggingFaceTB/SmolLM2-135M", 8, 512, 4
CONTENDERS = ("odeformer", "peft", "odeformer-bf16")


def convert(folder: Path) -> None:
    import odeformer as of

    of.from_pretrained(NAME).save_pretrained(folder / "base")


def with_odeformer(folder: Path, narrow: bool) -> None:
    from experiments.run import odeformer

    flags = f"""--model.lora {RANK} --model.solver.gradient checkpoint --data.context {TOKENS}
        --data.batch_size 1 --trainer.max_steps {UPDATES} --trainer.limit_val_batches 1
        --trainer.accelerator cpu {"--model.frozen_dtype bfloat16" * narrow}"""
    paths = ["--init", folder / "base", "--data.path", folder / "text.txt"]
    odeformer("fit", *paths, *flags.split(), "--out", folder / f"ours-{narrow}")


def with_peft(folder: Path) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = (folder / "text.txt").read_text(encoding="utf-8")
    ids = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text).input_ids)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=RANK, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    for window in ids[: UPDATES * TOKENS].view(UPDATES, 1, TOKENS):
        model(window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.merge_and_unload().save_pretrained(folder / "theirs")


def measured(contender: str, folder: Path) -> Row:
    torch.set_num_threads(1)
    if contender == "peft":
        with_peft(folder)
    else:
        with_odeformer(folder, contender.endswith("bf16"))
    return {"contender": contender, "peak_mb": peak_megabytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text.read_text(encoding="utf-8")[:30_000]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text.txt").write_text(text, encoding="utf-8")
        in_new_process(convert, folder)
        rows = []
        for contender in CONTENDERS:
            rows.append(in_new_process(measured, contender, folder))
            publish(Path(__file__).with_name("results.csv"), rows)


if __name__ == "__main__":
    main()
