target: 1.0
epochs: 5
