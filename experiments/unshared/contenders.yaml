euler:
coupled: --model.solver.method coupled --model.solver.gradient reversible
