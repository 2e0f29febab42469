model: {width: 8, code: 3}
lr: 0.01
steps: 15
