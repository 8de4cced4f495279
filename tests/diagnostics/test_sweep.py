import pytest

from odeformer.diagnostics.sweep import Budget, Quality

LOSS = Quality("loss", higher_is_better=False)


def rows():
    points = [(1, 3.0), (2, 2.1), (2, 2.2), (4, 2.0), (8, 2.0), (16, 1.99)]
    return [{"nfe": nfe, "loss": loss} for nfe, loss in points] + [{"error": "failed"}]


def test_the_best_trade_offs_are_those_that_nothing_as_cheap_beats():
    LOSS.mark_best(marked := rows())
    assert [row["best"] for row in marked] == [True, True, False, True, False, True, False]


@pytest.mark.parametrize(
    ("max_nfe", "max_drop", "wanted"), [(10, None, 3), (None, 0.15, 1), (None, 0, 3), (3, 5, 0)]
)
def test_a_budget_picks_the_cheapest_solver(max_nfe, max_drop, wanted):
    table = rows()
    assert Budget(max_nfe, max_drop).pick(table, table[4], LOSS) is table[wanted]


@pytest.mark.parametrize(
    ("budget", "message"),
    [(Budget(0.5, None), "cheapest .* takes 1"), (Budget(2, 0.01), "loses 0.1")],
)
def test_a_budget_that_nothing_meets_says_how_near_it_came(budget, message):
    with pytest.raises(ValueError, match=message):
        budget.pick(rows(), rows()[4], LOSS)
