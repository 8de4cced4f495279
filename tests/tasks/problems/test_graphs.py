"""What a line of graphs says reaches the model, or is refused by name."""

import json

import pytest
import torch
from helpers import gap, shaken

import odeformer as of
from odeformer.errors import UsageError


def graphs(tmp_path, *, flags={}, **keys):  # noqa: B006
    lines = [
        {"nodes": n, "edges": [[0, 1]], "target": ["a", "b"] + ["a"] * (n - 2)}
        for n in range(2, 30)
    ]
    lines[0] |= keys
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, lines[:-1])))
    (tmp_path / "valid.jsonl").write_text(json.dumps(lines[-1]))
    return of.Graphs(tmp_path, **flags)


def model_of(data):
    model = of.Reasoning(**data.describe(), dim=8, depth=1, test_rounds=2).model.eval()
    model.notation = data.notation
    return shaken(model, 0.3)


@pytest.mark.parametrize(
    ("directed", "edges", "count"),
    [
        (True, [[0, 1], [0, 1], [1, 0]], 3),
        (False, [[0, 1], [0, 1]], 2),
        (False, [[0, 1], [1, 0]], 1),
        (False, [[0, 1], [1, 0], [0, 1], [1, 0]], 2),
    ],
)
def test_an_edge_counts_as_often_as_it_is_listed_in_one_direction(tmp_path, directed, edges, count):
    data = graphs(tmp_path, edges=edges, flags={"directed": directed})
    assert data.part("train").batch([0])[2].shape == (1, 2 * count, 3)


def test_graphs_that_say_they_are_directed_are_read_so_unless_a_flag_disagrees(tmp_path):
    assert graphs(tmp_path, directed=True).part("train").batch([0])[2].tolist() == [
        [[0, 1, 0], [1, 0, 1]]
    ]
    with pytest.raises(UsageError, match='line 1 .* "directed": true.* --data.directed false'):
        graphs(tmp_path, directed=True, flags={"directed": False}).describe()
    with pytest.raises(UsageError, match="--data.directed false"):
        model_of(graphs(tmp_path)).answers({"nodes": 2, "edges": [], "directed": True})


def test_a_key_that_is_not_read_is_refused_unless_it_is_named_and_then_a_checker_sees_it(tmp_path):
    with pytest.raises(UsageError, match=r"line 1 .* 'weights'.* --data.ignored_keys .\[weights\]"):
        graphs(tmp_path, weights=[3]).describe()
    model = model_of(graphs(tmp_path, weights=[3], flags={"ignored_keys": ["weights"]}))
    graph = {"nodes": 2, "edges": [[0, 1]], "weights": [3]}
    assert model.answers(graph, check=lambda given, _: given["weights"] == [3])[0].verdict == "sure"


@pytest.mark.parametrize("answers", ["one", "many", "searched"])
def test_a_node_without_a_label_is_no_class_and_is_left_out_of_the_loss(tmp_path, answers):
    data = graphs(tmp_path, target=[None, "b"])
    batch = data.part("train").batch([0])
    assert (data.notation.outputs, batch[1].tolist()) == (("a", "b"), [[-1, 1]])
    settings = {} if answers == "searched" else {"jitter": 0}
    task = of.Reasoning(**data.describe(), answers=answers, dim=8, depth=1, **settings)
    logits = task.model(batch[0], edges=batch[2])[0]
    metrics = task.round(batch, None)
    assert task.objective(metrics).isfinite()
    if answers != "many":  # which shows the model some of the labels
        assert gap(metrics["loss"], -logits[0, 1].log_softmax(0)[1]) < 1e-5


def test_an_accent_is_the_same_however_it_is_stored_and_nan_is_no_label(tmp_path):
    data = graphs(tmp_path, input=["\u00e9", "e\u0301"], target=[float("nan"), "b"])
    ids, targets, _ = data.part("train").batch([0])
    assert (ids[0, 0], targets[0, 0]) == (ids[0, 1], -1)


def test_each_output_has_the_type_of_its_target(tmp_path):
    notation = graphs(tmp_path, target=[1, True]).notation
    assert json.dumps(notation.written([["1", "true", "a"]], "")) == '[1, true, "a"]'


def test_the_edges_go_to_the_models_device(tmp_path, monkeypatch):
    model, seen = model_of(graphs(tmp_path)).to("meta"), []
    monkeypatch.setattr(model, "think", lambda *_, edges, **__: seen.append(edges) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.answers({"nodes": 2, "edges": [[0, 1]]})
    assert seen[0].is_meta
    ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
    assert model.embed(ids, torch.tensor([[[0, 1]]])).edges.is_meta
