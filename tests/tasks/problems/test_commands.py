import itertools
import json
import random
import sys

import pytest
import torch
from helpers import command, gap, refusal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import odeformer as of
from odeformer.runs import trials as race
from odeformer.runs.stopping import Stopped
from odeformer.tasks.problems.trials import LayoutTrials, winner

FIT = ["fit", "--model", "Reasoning", "--model.dim", 16, "--model.depth", 2, "--model.lr", 0.02]
FIT += ["--trainer.enable_progress_bar", "false"]
CHECKS = """
def proper(graph, colours):
    assert "target" not in graph
    return all(colours[a] != colours[b] for a, b in graph["edges"])

def broken(graph, colours):
    return graph["weights"]
"""


def path_graph(count, first=0):
    """Its two colourings start with one colour or the other."""
    edges = [[n, n + 1] for n in range(count - 1)]
    return {"nodes": count, "edges": edges, "target": [(first + n) % 2 for n in range(count)]}


def write_graphs(path, graphs):
    path.write_text("".join(json.dumps(graph) + "\n" for graph in graphs))
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")
    (folder / "my_checks.py").write_text(CHECKS)
    sys.path.append(str(folder))
    yield folder
    sys.path.remove(str(folder))


@pytest.fixture(scope="module")
def run(home):
    """It colours a forest with two colours."""
    rng, graphs = random.Random(0), []
    for _ in range(300):
        parents = [rng.randrange(n) for n in range(1, rng.randint(3, 7))]
        colours = [rng.randrange(2)]
        for parent in parents:
            colours.append(1 - colours[parent])
        edges = [[parent, n] for n, parent in enumerate(parents, 1)]
        graphs.append({"nodes": len(colours), "edges": edges, "target": colours})
    data = ["--data", "Graphs", "--data.path", write_graphs(home / "trees.jsonl", graphs)]
    flags = ["--check", "my_checks.proper", "--model.reach", "near", "--data.batch_size", 16]
    command(*FIT, *data, *flags, "--trainer.max_steps", 200, "--out", home / "run")
    return home / "run"


def test_graphs_go_from_fit_to_checked_predictions_and_a_drawing(run, tmp_path):
    assert of.load(run).config.answers == "many"
    assert command("test", run, "--check", "my_checks.proper", "--json").json["accuracy"] > 0.95
    table = write_graphs(tmp_path / "new.jsonl", [path_graph(5), path_graph(9)])
    flags = ["--check", "my_checks.proper", "--samples", 3, "--plot", tmp_path / "a.svg"]
    for row, count in zip(
        command("predict", run, "--table", table, "--json", *flags).json, (5, 9), strict=True
    ):
        assert sorted(row["outputs"]) == [path_graph(count, first)["target"] for first in (0, 1)]
        assert row["output"] in row["outputs"]
        assert not row["unsure"]
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_samples_take_a_seed(run):
    from my_checks import proper

    (found,) = of.load(run).samples([path_graph(5)], 2, seed=3, check=proper)
    assert sorted(one.output for one in found) == [path_graph(5, n)["target"] for n in (0, 1)]


def test_sweep_starts_from_the_models_own_rounds_and_stores_a_limit_that_still_grows(run, tmp_path):
    of.load(run).save_pretrained(tmp_path)
    flags = ["--data", "Graphs", "--data.path", run.parent / "trees.jsonl", "--json"]
    flags += ["--check", "my_checks.proper", "--max_drop", 1, "--rounds", 2, "--store"]
    assert [row["rounds"] for row in command("sweep", tmp_path, *flags).json] == [256, 2]
    small, large = of.load(tmp_path).answers([path_graph(7), path_graph(47)], confidence=1)
    assert (small.rounds, large.rounds) == (2, 42)


def test_an_input_that_never_passes_spends_its_rounds_and_is_unsure(run):
    triangle = {"nodes": 3, "edges": [[0, 1], [1, 2], [0, 2]]}
    from my_checks import proper

    stuck, solved = of.load(run).answers([triangle, path_graph(3)], 40, check=proper)
    assert (stuck.unsure, stuck.rounds, solved.unsure) == (True, 40, False)
    assert solved.rounds < 40


def test_a_checker_is_named_as_the_users_and_never_imported_on_a_files_word(run):
    message = refusal("test", run, "--check", "my_checks.broken")
    assert "Your checker broken raised KeyError" in message
    assert '"edges"' in message
    assert "Your checker nowhere.f cannot be imported" in refusal(
        "test", run, "--check", "nowhere.f"
    )
    assert "--check my_checks.proper" in refusal("fit", "--out", run, "--resume")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"nodes": 2, "edges": [[0, 2]], "target": [0, 1]}', "its nodes are 0 to 1"),
        ('{"nodes": 2, "edges": [[0, 1]], "target": [0]}', "the graph has 2 nodes"),
        ('{"nodes": 2, "edges": [[0, 1]]}', "needs a list of symbols"),
        ("0,1", "is no graph"),
    ],
)
def test_a_bad_graph_is_named_with_its_line(line, cause, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(path_graph(3))}\n\n{line}\n")
    flags = ["--data", "Graphs", "--data.path", tmp_path / "a.jsonl", "--out", tmp_path / "run"]
    message = refusal(*FIT, *flags)
    assert "line 3" in message
    assert cause in message


def test_a_directed_edge_is_read_differently_at_its_two_ends(tmp_path):
    graphs = [path_graph(n) for n in range(2, 30)]
    data = of.Graphs(write_graphs(tmp_path / "a.jsonl", graphs), directed=True)
    board = data.notation.board('{"nodes": 2, "edges": [[1, 0]]}', "")
    assert data.notation.encoded(board, "").edges.tolist() == [[1, 0, 0], [0, 1, 1]]


def test_a_model_of_graphs_with_many_answers_is_exported(run, tmp_path):
    command("export", run, "--out", tmp_path / "a.pt2")
    model = of.load(run)
    ids, edges = model.preprocess([path_graph(6)])
    state, fixed = torch.randn(1, 6, 16), torch.tensor([[1, -1, -1, -1, -1, -1]])
    exported = torch.export.load(tmp_path / "a.pt2").module()
    found = exported(ids, state, edges=edges, fixed=fixed)
    assert gap(found[0], model(ids, state, edges, fixed)[0]) < 1e-4


def test_a_model_that_searches_is_drawn_resumed_and_exported(tmp_path):
    graphs = write_graphs(tmp_path / "a.jsonl", [path_graph(n) for n in range(2, 12)])
    run, flags = tmp_path / "run", ["--model.answers", "searched", "--model.test_rounds", 8]
    fit = [*FIT, "--data", "Graphs", "--data.path", graphs, *flags, "--out", run]
    command(*fit, "--trainer.max_steps", 2)
    command(*fit, "--trainer.max_steps", 4, "--resume")
    command("predict", run, "--table", graphs, "--plot", tmp_path / "a.png")
    assert (tmp_path / "a.png").exists()
    command("export", run, "--out", tmp_path / "a.pt2")
    ids, edges = of.load(run).preprocess([path_graph(6)])
    state = torch.zeros(1, 6, of.load(run).state_width)
    state[0, :, 1:] = 1
    logits, after, _ = torch.export.load(tmp_path / "a.pt2").module()(ids, state, edges=edges)
    assert logits.argmax(-1).tolist() == [[0] * 6]
    assert torch.equal(after, state)


@pytest.fixture
def reversing(tmp_path):
    """Only `ends` puts a letter beside its place in the answer."""
    words = ["".join(word) for word in itertools.product("abc", repeat=6)]
    (tmp_path / "a.csv").write_text("input,target\n" + "".join(f"{w},{w[::-1]}\n" for w in words))
    data = ["--data", "Puzzles", "--data.path", tmp_path / "a.csv", "--data.batch_size", 8]
    flags = ["--model.reach", "near", "--model.rounds", 2, "--model.test_rounds", 6]
    return [*FIT, *data, *flags, "--trainer.max_steps", 240, "--out", tmp_path / "run"]


def test_auto_tries_each_layout_stores_the_best_and_survives_a_stop(
    reversing, tmp_path, monkeypatch
):
    made, figures = [], race._metrics

    def stopping_once(assembly, choice, *rest):
        made.append(choice["layout"])
        if len(made) == 2:
            raise Stopped(15)
        return figures(assembly, choice, *rest)

    monkeypatch.setattr(race, "_metrics", stopping_once)
    assert "To go on: odeformer fit" in refusal(*reversing)
    assert "Chose --model.layout ends" in command("fit", "--out", tmp_path / "run", "--resume").err
    assert made == ["cells", "ends", "ends", "free"]
    trials = json.loads((tmp_path / "run/race.json").read_text())["trials"]
    assert sum(trial["updates"] for trial in trials) <= 240 / 2
    opened = of.Run(tmp_path / "run")
    assert opened.config()["model"]["init_args"]["layout"] == "ends"
    assert opened.task.model.predict(["abcabb", "abcabbcccab"]) == ["bbacba", "bacccbbacba"]


def test_a_setting_without_effect_is_refused_before_any_trial(reversing, tmp_path):
    message = refusal(*reversing, "--model.answers", "searched", "--model.jitter", 0.1)
    assert "jitter has no effect" in message
    assert "Trial" not in message


@pytest.mark.parametrize(
    ("near", "far", "chosen"),
    [
        ((0.9, 0.3), (0.92, 0.1), 0),
        ((0.7, 0.1), (0.92, 0.3), 1),
        ((0, 0.9), (0, 0.5), 1),
        ((0, 0.5), (0.01, 0.48), 0),
    ],
)
def test_near_wins_unless_it_is_clearly_behind(near, far, chosen):
    same = {"layout": "cells", "backwards": False, "count": 400}
    assert winner([same | {"accuracy": a, "loss": b} for a, b in (near, far)]) == chosen


@pytest.mark.parametrize(
    ("near", "far", "chosen"), [(0.3, 0.95, "near"), (0.1, 0.8, "near"), (0.2, 0.95, "all")]
)
def test_on_grids_of_any_size_attention_must_be_far_ahead(near, far, chosen):
    same = {"layout": "cells", "backwards": False, "count": 400}
    done = [same | {"reach": "near", "accuracy": near}, same | {"reach": "all", "accuracy": far}]
    assert LayoutTrials(done, data=None, free_size=True).pick(done)["reach"] == chosen


def test_targets_may_be_words_and_any_of_several_counts_as_right(tmp_path):
    words = ["".join(word) for n in (2, 3, 4) for word in itertools.product("abx", repeat=n)]
    sounds = {"a": "ah", "b": "be", "x": "k s"}
    rows = [f"{word}\t{' '.join(sounds[letter] for letter in word)}" for word in words]
    (tmp_path / "train.tsv").write_text("\n".join(["input\ttarget", *rows[1:]]))
    (tmp_path / "valid.tsv").write_text("input\ttarget\naa\tah\naa\tah ah\n")
    data = ["--data", "Puzzles", "--data.path", tmp_path, "--data.target_symbols", "words"]
    flags = ["--model.layout", "free", "--model.reach", "near", "--data.batch_size", 8]
    command(*FIT, *data, *flags, "--trainer.max_steps", 150, "--out", tmp_path / "run")
    assert (
        command("predict", tmp_path / "run", "xaxb", "--json").json[0]["output"] == "k s ah k s be"
    )
    assert command("validate", tmp_path / "run", "--json").json["accuracy"] == 1


class Halving(of.RoundTask):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.loop, self.head = of.Loop(of.ODETransformer(8, 1, 2)), nn.Linear(8, 8)

    def forward(self, inputs, state=None):
        state = self.loop(inputs, state)
        return self.head(state), state, state[:, 0, 0] > 0

    def round(self, batch, state):
        outputs, state, halt = self(batch[0], state)
        return {"loss": (outputs - batch[0] / 2).square().mean(), "state": state, "halt": halt}

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.linspace(-1, 1, 160).view(4, 5, 8)), 4)

    val_dataloader = train_dataloader


def test_a_task_of_ones_own_is_exported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_tasks", sys.modules[__name__])
    run, own = tmp_path / "run", ["--model", "my_tasks.Halving"]
    command("fit", *own, "--trainer.max_steps", 2, "--out", run)
    assert "--model my_tasks.Halving" in refusal("export", run, "--out", tmp_path / "a.pt2")
    command("export", run, *own, "--out", tmp_path / "a.pt2")
    inputs, state = torch.randn(2, 7, 5, 8)
    wanted = of.Run(run, {"model": "my_tasks.Halving"}).task(inputs, state)
    found = torch.export.load(tmp_path / "a.pt2").module()(inputs, state)
    assert gap(found[0], wanted[0]) < 1e-5
    assert torch.equal(found[2], wanted[2])
