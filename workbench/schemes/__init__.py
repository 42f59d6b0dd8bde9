"""Quantization schemes as immutable values."""

from workbench.schemes.presets import PRESETS
from workbench.schemes.scheme import Options, Scheme, SchemeLike, scheme

__all__ = ["PRESETS", "Options", "Scheme", "SchemeLike", "scheme"]
