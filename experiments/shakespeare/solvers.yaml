ode: [euler 2, euler 4, euler 48]
elastic: [euler 2, euler 4, euler 8, euler 48]
