import torch

FREQUENCIES = torch.linspace(0.1, 1.0, 6) + 0.01 * torch.randn(6)


def expand(x):
    return torch.sin(x * FREQUENCIES)
