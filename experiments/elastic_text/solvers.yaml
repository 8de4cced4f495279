fixed: [euler 2, euler 6, dopri5 0.001]
elastic: [euler 2, euler 3, euler 6, euler 24, dopri5 0.001]
