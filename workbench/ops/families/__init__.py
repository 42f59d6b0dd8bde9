"""Format families: how a scheme's codes and scales are computed, stored and read back.

A new family is a subclass of `FormatFamily` and a case in `get_format_family`. Other modules read its
capabilities and never test its type. (`Scheme.family` is unrelated: it is a label for plot legends.)
"""

from functools import lru_cache

from workbench.ops.families.base import FormatFamily, PartLayout, Parts, PreparedCast
from workbench.ops.families.block_scaled import BlockScaledFamily, FittedCodeBookFamily, TensorScaledFamily
from workbench.ops.families.nested_scales import DoubleQuantizedFamily, SuperBlockFamily
from workbench.schemes import Scheme
from workbench.schemes.elements import FittedFormat

__all__ = ["FormatFamily", "PartLayout", "Parts", "PreparedCast", "get_format_family"]

_TWO_LEVEL_FAMILY_BY_CONVENTION: dict[str, type[FormatFamily]] = {
    "nvfp4": TensorScaledFamily,
    "bitsandbytes": DoubleQuantizedFamily,
    "k_quant": SuperBlockFamily,
}


@lru_cache(maxsize=4096)
def get_format_family(scheme: Scheme) -> FormatFamily:
    """Return the family that implements `scheme`, bound to that scheme."""
    if scheme.scale_levels == 2:
        return _TWO_LEVEL_FAMILY_BY_CONVENTION[scheme.convention](scheme)
    if isinstance(scheme.element, FittedFormat):
        return FittedCodeBookFamily(scheme)
    return BlockScaledFamily(scheme)
