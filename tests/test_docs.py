"""The manual's commands and code, run in order on small stand-ins for a user's files."""

import json
import re
import shlex
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import TINY, command, write_corpus, write_pairs, write_photos, write_table
from measurements import patients, saved, tank, waves
from originals import write, write_gpt2, write_vit

from odeformer.integrate.gradients import MODES
from odeformer.integrate.methods import METHODS
from odeformer.tasks.series.charges import charged_bodies

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STUDIES = sorted((ROOT / "experiments").rglob("README.md"))
NOT_RUN = ("devices.md", "results.md", "performance.md")  # they need more than a test has
RUN = [page for page in PAGES if page.name not in NOT_RUN]
SHORT = ["--trainer.max_steps", 2, "--trainer.limit_val_batches", 1]


@pytest.fixture(autouse=True)
def own_tables():
    """A page adds methods and a mode, which other tests must not meet."""
    with patch.dict(METHODS), patch.dict(MODES):
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(Path("photos"))
    shutil.copytree("photos/down", "more")
    shutil.copy("more/0.png", "new.jpg")
    write_corpus(Path("book.txt"))
    write_table(Path("reviews.csv"))
    saved(waves().rename(columns={"a": "north", "b": "south"}), "demand.csv")
    saved(tank(), "tank.csv")
    saved(tank(40).assign(level=tank(20)["level"]), "plan.csv")
    saved(charged_bodies(2, 3, 41, 0, start=0), "bodies.csv")
    saved(patients(20).rename(columns={"sick": "died"}), "patients.csv")
    Path("sums.csv").write_text("input,target\n" + "".join(f"{n}+{n},{2 * n}\n" for n in range(30)))
    Path("mazes.csv").write_text("input,target\nS.E/###,SoE/###\nS#/E.,S#/E.\nS./#E,So/#E\n")
    graphs = [{"nodes": n, "edges": [[0, 1]], "target": [0] + [1] * (n - 1)} for n in (2, 3, 4)]
    Path("graphs.jsonl").write_text("\n".join(map(json.dumps, graphs)))
    for path in list(write_pairs(Path("pairs"), 50).iterdir()):
        path.rename(path.with_suffix(".en" if path.suffix == ".src" else ".de"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", RUN, ids=lambda page: page.name)
def test_the_page_works_as_written(page, home):
    names = {}
    if page.name in ("converting.md", "folding.md", "tuning.md"):
        # A folder comes before a name on the Hub.
        write_gpt2(Path("distilbert/distilgpt2"), n_layer=6)
        write_vit(Path("google/vit-base-patch16-224"))
        write(Path("HuggingFaceTB/SmolLM2-135M-Instruct"), "LlamaForCausalLM")
        write(Path("sentence-transformers/all-MiniLM-L6-v2"), "BertModel")
    if page.name == "gradients.md":
        data = ["--data", "ImageFolder", "--data.path", "photos", "--out", "runs/photos"]
        command("fit", "--model", "ImageClassification", *data, *TINY, *SHORT)
    for kind, code in re.findall(
        r"```(sh|python|py|yaml)\n(.*?)```", page.read_text("utf-8"), re.S
    ):
        if kind == "python":
            exec(code, names)
            continue
        if kind == "py":
            Path(code.split()[1] if code.startswith("#") else "checks.py").write_text(code, "utf-8")
            continue
        if kind == "yaml":  # its first line is a comment that names the file
            Path(code.split()[1]).write_text(code, "utf-8")
            continue
        for words in map(shlex.split, code.replace("\\\n", "").splitlines()):
            if words[:2] == ["odeformer", "fit"]:
                command(*words[1:], *SHORT, *([] if {"--init", "Series"} & {*words} else TINY))
            elif words[0] == "odeformer":
                command(*words[1:])


@pytest.mark.parametrize("page", PAGES + STUDIES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
