"""The demos. Each is a module with `show(arguments, out)` and the name of its `PICTURE`."""

DEMOS = {
    "digits": "compares solvers",
    "sudoku": "compares counts of rounds",
    "sums": "goes from short sums to long ones",
}
