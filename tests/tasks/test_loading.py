import subprocess
import sys
from pathlib import Path

_PROGRAM = """
import sys
from pathlib import Path

import torch
import odeformer as of

models = {run.name: of.load(run) for run in Path(sys.argv[1]).iterdir()}
models["LanguageModeling"].generate(torch.tensor([[1]]), 2)
print(*sys.modules)
"""


def test_loading_and_using_a_model_imports_no_compiler_or_trainer():
    stored = Path(__file__).parents[1] / "stored" / "4"
    imported = subprocess.check_output([sys.executable, "-c", _PROGRAM, stored], text=True).split()
    slow = {"torch._dynamo", "torch._inductor", "lightning", "scipy", "sympy", "transformers"}
    assert "odeformer.tasks.text.language.model" in imported
    assert slow.isdisjoint(imported)
