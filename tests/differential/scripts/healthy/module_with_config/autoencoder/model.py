from torch import nn


def build(width, code):
    return nn.Sequential(nn.Linear(width, code), nn.Tanh(), nn.Linear(code, width))
