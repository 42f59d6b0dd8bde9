"""A small synthetic layer whose inputs are correlated and have outlier channels, as real inputs do."""

import torch


def make_layer(rows=37, columns=80, samples=600, seed=0):
    """Return a weight, calibration inputs and held-out inputs."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(rows, columns, generator=generator) * 0.05
    mixing = torch.randn(columns // 4, columns, generator=generator)
    x = torch.randn(2 * samples, columns // 4, generator=generator) @ mixing
    x += 0.5 * torch.randn(2 * samples, columns, generator=generator)
    x[:, 3::29] *= 12
    return weight, x[:samples], x[samples:]


def compute_output_error(weight, dequantized, x):
    return float((x.double() @ (dequantized - weight).double().T).square().sum())
