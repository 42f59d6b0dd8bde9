"""Errors and warnings of quantization and matmul."""


class NonFiniteError(ValueError):
    """The input contains a NaN or an infinity."""


class ScaleOverflowError(ValueError):
    """A block's scale overflows the scale dtype."""


class ScaleUnderflowWarning(UserWarning):
    """A block's scale underflows the scale dtype, so the block dequantizes to zeros."""


class SumOverflowError(OverflowError, ValueError):
    """An integer matmul's k is so large that some inputs would overflow its int32 accumulators."""
