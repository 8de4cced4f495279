elastic: [euler 1, euler 2, euler 4, euler 6, euler 48, rk4 4, dopri5 0.001, tsit5 0.001]
ordinary-4: [euler 2, euler 3, euler 4] # fewer steps drop layers
