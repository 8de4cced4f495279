"""The demos. Each is a module with `show(arguments, out)` and the name of its `PICTURE`."""

DEMOS = {
    "digits": "compares solvers",
    "orbits": "learns the law of five charged bodies, and draws twenty",
    "sudoku": "compares counts of rounds",
    "sums": "goes from short sums to long ones",
}
