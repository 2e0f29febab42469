def criterion(output):
    return (output - 1).square().mean()
