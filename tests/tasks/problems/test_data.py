import itertools
import json
import pickle
import random
import re

import numpy as np
import pytest
import torch
from helpers import SOLUTION
from scipy import ndimage, optimize

import odeformer as of
from odeformer.errors import UsageError
from odeformer.tasks.problems.choices import open_choices
from odeformer.tasks.problems.data import sudoku_grids
from odeformer.tasks.problems.notation.symbols import Notation

PUZZLE = "0" * 10 + SOLUTION[10:]


def table(tmp_path, *rows, name="a.csv", header="input,target"):
    (tmp_path / name).write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")
    return str(tmp_path / name)


def pairs(data):
    """Every example, through its ids and back."""
    found = set()
    data.use_layout("cells", False)
    for part in ("train", "val"):
        ids, targets = data.part(part).batch(list(range(len(data.part(part)))))
        for given, wanted in zip(ids.numpy(), targets.numpy(), strict=True):
            rows = [[data.notation.inputs[n] for n in row if n > 0] for row in np.atleast_2d(given)]
            text = "/".join("".join(row) for row in rows if row)
            found.add((text, data.notation.written(data.notation.symbols(wanted), text)))
    return found


@pytest.mark.parametrize(
    "rows",
    [
        ["007,700", "12,2", "5,5555", "a/b,x"],  # a / in few inputs is a symbol
        ["ab/cd,ac/bd", "abc/def,ad/be/cf", "a/b,ab"],
    ],
)
def test_lengths_may_differ_and_every_text_comes_back(tmp_path, rows):
    assert pairs(of.Puzzles(table(tmp_path, *rows))) == {tuple(row.split(",")) for row in rows}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Solution;Puzzle", "{1};{0}"),
        ("My sums\n\nid,question,answer,level", "7,{0},{1},easy"),
        ("", "{0}\t{1}\r"),
    ],
)
def test_a_table_as_users_save_it(tmp_path, header, row):
    wanted = {("012", "210"), ("10", "01"), ("221", "122")}
    path = table(tmp_path, *[row.format(*pair) for pair in wanted], header=header)
    assert pairs(of.Puzzles(path)) == wanted


def test_words_and_a_grid_of_one_size(tmp_path):
    path = table(tmp_path, "up up 10 up,10 up up up", "up 10 / 10 up,up 10 / 10 up")
    data = of.Puzzles(path, symbols="words", grid=[2, 2])
    assert data.describe().items() >= {"vocab_size": 3, "num_classes": 2, "grid": [2, 2]}.items()
    answer = [["up", "10"], ["10", "up"]]
    assert data.notation.written(answer, "up up 10 up") == "up 10 10 up"
    assert data.notation.written(answer, "up up / 10 up") == "up 10 / 10 up"


@pytest.mark.parametrize(
    ("kind", "settings", "bad", "named"),
    [
        (of.Puzzles, {}, "ab/c,ab/cd", "input in line 3 .* ragged grid: row 2 has 1"),
        (of.Puzzles, {"grid": [2, 2]}, "abc,abcd", "line 3 .* 3 symbols, but the grid is 2 × 2"),
        (of.Puzzles, {}, "1.23457E+14,ab", "rounded .* line 3"),
        (of.Sudoku, {}, f"{PUZZLE[1:]},{SOLUTION}", "line 3 .* 80 cells"),
        (of.Sudoku, {}, f"1.23457E+80,{SOLUTION}", "spreadsheet rounded .* line 3"),
        (of.Sudoku, {}, f"x{PUZZLE[1:]},{SOLUTION}", "line 3 .* symbol 'x'"),
        (of.Sudoku, {}, f"11{'.' * 79},{SOLUTION}", "line 3 .* 1 is twice in row 1"),
        (of.Sudoku, {}, f"2{'.' * 80},{SOLUTION}", "line 3 .* clue 2 in row 1, column 1"),
        (of.Sudoku, {}, f"{'.' * 81},{PUZZLE}", "target in line 3 .* a blank"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, kind, settings, bad, named):
    good = "ab/cd,ab/cd" if kind is of.Puzzles else f"{PUZZLE},{SOLUTION}"
    with pytest.raises(UsageError, match=named):
        kind(table(tmp_path, good, bad), **settings).describe()


@pytest.mark.parametrize("row", ["aZ,aa", "ba,aZ", "ba,aab", "ba,a"])
def test_a_held_out_example_without_room_counts_as_wrong(tmp_path, row):
    table(tmp_path, "ab,aa", "aa,aa", name="train.csv")
    table(tmp_path, "bb,aa", row, name="valid.csv")
    data = of.Puzzles(str(tmp_path), grid=True)
    with pytest.warns(UserWarning, match=r"1 of 2 .* wrong.* line 3 of .*valid.csv"):
        task = of.Reasoning(**data.describe(), dim=8, heads=2, depth=1, test_rounds=1).eval()
    # With one symbol to write, the model gets the other example right.
    assert task.step(next(iter(data.val_dataloader())))["accuracy"] == 0.5


def test_a_large_input_rules_attention_out_and_one_past_the_limit_is_refused(tmp_path):
    rows = [f"{letter * 5000},{letter * 5000}" for letter in "ab"]
    described = of.Puzzles(table(tmp_path, *rows)).describe()
    assert {one["reach"] for one in open_choices(described["choices"], {}, False)} == {"near"}
    task = of.Reasoning(**described, reach="all", dim=8, heads=2)
    with pytest.raises(UsageError, match="most is 4,096.* --model.reach near"):
        task.model(torch.zeros(1, 5000, dtype=torch.long))
    with pytest.raises(UsageError, match="from 1 to 2,097,152"):
        Notation().board("a" * (2**21 + 1), "The input")


@pytest.mark.parametrize(
    ("longest", "wanted"),
    [
        (2100, {("free", "near")}),
        (700, {("free", "near"), ("free", "all")}),  # the others would give every input 1,400 cells
        (9, {(layout, reach) for layout in ("free", "cells", "ends") for reach in ("near", "all")}),
    ],
)
def test_auto_passes_over_what_cannot_hold_the_data_or_is_mostly_empty(tmp_path, longest, wanted):
    words = ["".join(word) for word in itertools.permutations("abcde", 3)] + [
        ("abc" * 700)[:longest]
    ]
    table(tmp_path, *[f"{w},{w * 3}" for w in words], name="train.csv")
    table(tmp_path, "ab,ababab", name="valid.csv")
    choices = of.Puzzles(str(tmp_path)).describe()["choices"]
    assert {(one["layout"], one["reach"]) for one in open_choices(choices, {}, False)} == wanted


def test_a_slip_is_named_and_only_frequent_other_targets_mean_many_answers(tmp_path):
    rows = [f"{n:03},{n % 7:03}" for n in range(200)]
    with pytest.warns(UserWarning, match="several targets, such as in line 7 .* line 202"):
        described = of.Puzzles(table(tmp_path, *rows, "005,006")).describe()
    assert of.Reasoning(**described).model.config.answers == "one"
    others = [f"{n:03},{(n + 1) % 7:03}" for n in range(20)]
    described = of.Puzzles(table(tmp_path, *rows, *others)).describe()
    assert of.Reasoning(**described).model.config.answers == "many"


@pytest.mark.parametrize("kind", ["Puzzles", "Sudoku", "Mazes"])
def test_a_spawned_worker_gets_the_examples_and_not_their_module(tmp_path, kind):
    settings = {"Puzzles": {"path": table(tmp_path, *[f"{n},{n}" for n in range(30)])}, "Mazes": {}}
    table(tmp_path, f"{PUZZLE},{SOLUTION}", name="train.csv")
    if kind == "Sudoku":
        other = "".join(map(str, sudoku_grids.random_solution(random.Random(0))))
        table(tmp_path, f"{other},{other}", name="valid.csv")
    data = getattr(of, kind)(**settings.get(kind, {"path": str(tmp_path)}))
    data.is_checked, data.trainer_holds = True, lambda: "what cannot be pickled"
    for loader in (data.train_dataloader(), data.val_dataloader()):
        sent = pickle.loads(pickle.dumps(loader.dataset))
        assert sent.batch([0, 0])[0].shape == loader.dataset.batch([0, 0])[0].shape
    assert len(sent.batch([0])[-1].texts) == 1


def test_targets_cannot_grow_an_input_past_the_limit(tmp_path):
    path = table(tmp_path, "0/1," + "/".join("1" * 99), "1/0," + "1" * 99, "1/1,0/0")
    with pytest.raises(UsageError, match="line . .* needs 9,801 cells"):
        of.Puzzles(path).describe()


@pytest.mark.parametrize(("grid", "between"), [([2, 3], ""), (None, "/"), (None, "")])
@pytest.mark.parametrize("separator", [",", ", ", "\t"])
def test_a_space_is_a_symbol_at_the_edges_too(tmp_path, grid, between, separator):
    mazes = [f"{n:06b}".replace("0", " ").replace("1", "#") for n in range(64)]
    texts = [maze[:3] + between + maze[3:] for maze in mazes]
    rows = [text + separator + text[::-1] for text in texts]
    data = of.Puzzles(table(tmp_path, *rows, header=f"input{separator}target"), grid=grid)
    read = [["".join(map("".join, board)) for board in one[:2]] for one in data.found["train"]]
    assert read == [[maze, maze[::-1]] for maze in mazes]
    assert data.notation.written(data.found["train"][1].target, texts[1]) == texts[1][::-1]


def test_spaces_that_only_lay_a_text_out_are_no_symbols(tmp_path):
    path = table(tmp_path, "ab / cd,dc / ba", " aa / bb ,bb / aa", "cd / cd,dc / dc ")
    assert pairs(of.Puzzles(path)) == {("ab/cd", "dc/ba"), ("aa/bb", "bb/aa"), ("cd/cd", "dc/dc")}


@pytest.mark.parametrize(
    ("given", "cells"),
    [
        ([10, "a", "7"], [["10", "a", "7"]]),
        ([True, 0.5, None, "false"], [["true", "0.5", "null", "false"]]),
        ([[0, " "], [10, "/"]], [["0", " "], ["10", "/"]]),
    ],
)
def test_a_json_list_is_a_sequence_and_a_list_of_lists_a_grid(tmp_path, given, cells):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"input": given, "target": given}))
    data = of.Puzzles(str(path))
    assert data.found["train"][0][:2] == (cells, cells)
    assert data.notation.written(cells, json.dumps(given)) == json.dumps(given)
    path.write_text(json.dumps({"input": [1, "1"], "target": [0, 0]}))
    with pytest.raises(UsageError, match='both 1 and "1"'):
        of.Puzzles(str(path)).describe()
    path.write_text(json.dumps({"input": [[given]], "target": given}))
    with pytest.raises(UsageError, match="line 1 .* must be a JSON list of symbols"):
        of.Puzzles(str(path)).describe()


def test_turned_and_mirrored_grids_fall_into_one_part(tmp_path):
    family = {}
    for n, grid in enumerate(np.random.default_rng(0).integers(9, size=(40, 2, 3)).astype(str)):
        for copy in [np.rot90(side, turns) for side in (grid, grid.T) for turns in range(4)]:
            family["/".join(map("".join, copy))] = n
    data = of.Puzzles(table(tmp_path, *[f"{text},{text}" for text in family]))
    train, val = (
        {family["/".join(map("".join, one.input))] for one in data.examples(part)}
        for part in ("train", "val")
    )
    assert val
    assert not train & val


PANGRAM = "quick brown foxes jump over lazy dogs with every word at hand"
REVERSED = [f"{word},{word[::-1]}" for word in PANGRAM.split()]


@pytest.mark.parametrize(
    ("first", "is_header"),
    [
        ("word,reversed", None),
        ("answer,rewsna", None),
        ("water,retaw", False),
        ("word,answer", True),
    ],
)
def test_a_first_row_of_words_is_read_rightly_or_asked_about(tmp_path, first, is_header):
    data = of.Puzzles(table(tmp_path, *REVERSED, header=first))
    if is_header is None:
        with pytest.raises(UsageError, match="Line 1 .* --data.header"):
            data.describe()
    else:
        rows = REVERSED if is_header else [first, *REVERSED]
        assert pairs(data) == {tuple(row.split(",")) for row in rows}


def test_unknown_names_are_a_header_above_numbers_and_else_asked_about(tmp_path):
    path = table(tmp_path, "01,10", "11,00", header="before,after")
    assert pairs(of.Puzzles(path)) == {("01", "10"), ("11", "00")}
    path = table(tmp_path, "dog,chien", "cat,chat", header="english,french")
    with pytest.raises(UsageError, match=re.escape("--data.header")):
        of.Puzzles(path).describe()
    assert pairs(of.Puzzles(path, header=True)) == {("dog", "chien"), ("cat", "chat")}


def solvable_otherwise(puzzle, solution):
    """By integer programming, with a variable for each row, column and digit."""
    index = np.arange(729).reshape(9, 9, 9)
    boxes = index.reshape(3, 3, 3, 3, 9).transpose(0, 2, 4, 1, 3)
    groups = [index, index.transpose(0, 2, 1), index.transpose(1, 2, 0), boxes]
    once = np.eye(729)[np.concatenate([group.reshape(81, 9) for group in groups])].sum(1)
    clues, own = ((np.array(g)[:, None] == np.arange(1, 10)).ravel() for g in (puzzle, solution))
    assert (once @ own == 1).all()
    assert (own >= clues).all()
    rules = [optimize.LinearConstraint(once, 1, 1), optimize.LinearConstraint(1.0 * own, 0, 80)]
    bounds = optimize.Bounds(1.0 * clues, 1)
    return optimize.milp(np.zeros(729), constraints=rules, integrality=1, bounds=bounds).success


def test_a_generated_sudoku_has_one_solution_under_every_symmetry():
    rng = random.Random(0)
    solutions = [sudoku_grids.random_solution(rng) for _ in range(4)]
    made = np.array([(sudoku_grids.dug(one, 28, rng), one) for one in solutions])
    moved = sudoku_grids.transformed(made, np.random.default_rng(0))
    assert (moved != made).mean() > 0.5
    assert ((moved[:, 0] > 0).sum(1) == 28).all()
    assert not any(solvable_otherwise(*pair) for pair in moved)
    assert solvable_otherwise([0] * 81, solutions[0])
    marks = [sudoku_grids.fingerprints(pairs[:, 1]).tolist() for pairs in (made, moved)]
    assert marks[0] == marks[1]
    assert len(set(marks[0])) == 4


def test_a_sudoku_that_is_a_held_out_one_in_disguise_is_not_trained_on(tmp_path):
    rng = random.Random(0)
    grids = np.array([[sudoku_grids.random_solution(rng)] * 2 for _ in range(3)])
    grids[:, 0, ::2] = 0
    grids[1] = sudoku_grids.transformed(grids[2:], np.random.default_rng(0))[0]
    rows = [",".join("".join(map(str, grid)) for grid in pair) for pair in grids]
    table(tmp_path, *rows[:2], name="train.csv")
    table(tmp_path, rows[2], name="valid.csv")
    data = of.Sudoku(str(tmp_path), shown=0.5)
    with pytest.warns(UserWarning, match="Left out 1 training"):
        assert len(data.part("train")) == 1
    torch.manual_seed(0)
    ids, targets = data.part("train").batch([0] * 50)
    assert ((ids == 0) | (ids == targets + 1)).all()
    clues = (ids > 0).sum((1, 2))
    assert 40 <= clues.min() < 43 < 55 < clues.max() < 70


@pytest.mark.parametrize("size", [5, 7, 11])
def test_a_mazes_target_is_its_one_path_and_parts_share_no_maze(size):
    data, seen = of.Mazes(size), {}
    for part in ("train", "val", "test"):
        for n in range(20):
            maze, marked = map(np.array, data.example(part, n)[:2])
            floor, path = maze != "#", np.isin(marked, list("SoE"))
            assert (np.where(marked == "o", ".", marked) == maze).all()
            assert ndimage.label(floor)[1] == ndimage.label(path)[1] == 1
            assert floor.sum() == 2 * (size // 2) ** 2 - 1  # so it is a tree
            beside = ndimage.convolve(1 * path, [[0, 1, 0], [1, 0, 1], [0, 1, 0]])
            assert (beside[path] == np.where(marked == "o", 2, 1)[path]).all()
            for view in [maze] if size == 5 else [floor, floor.T, floor[::-1]]:
                assert seen.setdefault(view.tobytes(), part) == part
    assert of.Mazes(size).example("test", 3) == data.example("test", 3)
