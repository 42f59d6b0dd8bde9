"""Fitting a code book to a tensor by Lloyd-Max iteration."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from workbench.ops.blocks import Cast, Matrix
from workbench.ops.codecs import get_codec, make_codec
from workbench.schemes import Scheme
from workbench.schemes.elements import CodeBookFormat, FloatFormat

# Histogram bins: a 12-bit float with a maximum just below 4, a relative width of 1/128 and 15 binades.
_BINS = FloatFormat(4, 7, bias=14)
_ITERATIONS = 100


def fit_code_book(matrix: Matrix, scheme: Scheme) -> CodeBookFormat:
    """Return the levels that minimize the squared error with the scheme's blocks and scales."""
    level_count = 1 << scheme.bits
    uniform = CodeBookFormat(tuple(np.linspace(-1, 1, level_count).tolist()))
    if not matrix.element_count:
        return uniform
    scale_codec = get_codec(replace(scheme, rounding="nearest"), uniform)
    cast = Cast(matrix, make_codec(_BINS, scale_codec.rule, scale_codec.scale_format), scheme.block)
    positive, negative = np.split(cast.compute_code_weights(), 2)
    weights = np.concatenate([negative[:0:-1], [negative[0] + positive[0]], positive[1:]])
    if not 0 < weights.sum() < np.inf:
        return uniform  # all zeros, or input that the cast will reject
    levels = _run_lloyd_max(_BINS.levels().astype(np.float64), weights / weights.sum(), level_count)
    if scheme.rounding == "stochastic":  # a value beyond the outermost levels would saturate
        levels = np.concatenate([[-1], levels[1:-1].clip(-1, 1), [1]])
    return CodeBookFormat(tuple(levels.astype(np.float32).tolist()))


def _run_lloyd_max(
    bins: NDArray[np.float64], weights: NDArray[np.float64], level_count: int
) -> NDArray[np.float64]:
    occupied_bins = bins[weights > 0]
    if len(occupied_bins) <= level_count:
        return np.pad(occupied_bins, (0, level_count - len(occupied_bins)), "edge")
    # Initialize with the asymptotically optimal level density: the cube root of the data's density.
    cumulative_density = np.cumsum(np.cbrt(weights * np.gradient(bins) ** 2))
    levels: NDArray[np.float64] = np.interp(
        (np.arange(level_count) + 0.5) / level_count * cumulative_density[-1], cumulative_density, bins
    )
    mass, moment = (np.concatenate([[0], np.cumsum(terms)]) for terms in (weights, weights * bins))
    for _ in range(_ITERATIONS):
        edges = np.concatenate([[0], np.searchsorted(bins, (levels[:-1] + levels[1:]) / 2), [len(bins)]])
        cell_mass = np.diff(mass[edges])
        levels = np.sort(np.divide(np.diff(moment[edges]), cell_mass, out=levels, where=cell_mass > 1e-12))
    return levels
