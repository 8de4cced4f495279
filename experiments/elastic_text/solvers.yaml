fixed: [euler 2, euler 6, euler 48, dopri5 0.001]
kinetic: [euler 2, euler 6, dopri5 0.001]
elastic: [euler 2, euler 6, euler 48, rk4 6, dopri5 0.001, tsit5 0.001]
elastic-kinetic: [euler 2, euler 6, euler 48, rk4 6, dopri5 0.001, tsit5 0.001]
