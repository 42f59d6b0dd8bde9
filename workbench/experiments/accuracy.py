"""The accuracy of an approximate result."""

from workbench.ops.arrays import Array, as_tensor
from workbench.sweeps.metrics import compute_sqnr_db


def sqnr_db(exact: Array, approximate: Array) -> float:
    """Compute the SQNR as a sweep does: infinite if the arrays are equal, and NaN if `exact` is all zeros."""
    signal, approximation = as_tensor(exact).double(), as_tensor(approximate).double()
    if signal.shape != approximation.shape:
        raise ValueError(
            f"The shapes differ: approximate must have the shape of exact, {tuple(signal.shape)}, "
            f"got {tuple(approximation.shape)}."
        )
    signal_power, mse = (x.square().mean().cpu().numpy() for x in (signal, approximation - signal))
    return float(compute_sqnr_db(signal_power, mse))
