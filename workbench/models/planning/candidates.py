"""The options that `recommend` tries for each layer, and the uniform schemes that it compares with."""

import itertools
import math
from collections.abc import Sequence

from workbench.methods.layer_config import LayerConfig, parse_layer_config
from workbench.models.export.contents import LayerSpec
from workbench.models.export.targets import GGUF, NATIVE, ExportTarget
from workbench.models.loading.layers import Layer
from workbench.schemes import SchemeLike

# Rotated weights are nearly normal, so one scale per row is enough and a fitted code book wastes no level.
_NATIVE_SCHEMES = ("lloyd2", "lloyd3", "lloyd4", "int5", "int6", "int8")
# q4_0, q4_1 and q5_1 are dominated by one of these of the same size, or by a mix of two.
_GGUF_SCHEMES = ("mxfp4", "iq4_nl", "q4_k", "q5_0", "q8_0")
_BASELINE_SCHEMES = (
    *("int2-g64-asym", "int3-g128-asym", "int3-g64-asym", "int3-g32-asym", "int4-g128-asym", "mxfp4"),
    *("nvfp4", "nf4", "q4_0", "q4_1", "q5_0", "mxfp6", "int6-g64-asym", "e4m3", "int8", "q8_0"),
)
_BASELINE_COUNT = 3


def list_options(
    layer: Layer,
    target: ExportTarget,
    schemes: Sequence[SchemeLike] | None,
    methods: Sequence[str] | None,
    activations: SchemeLike | None,
) -> list[LayerConfig]:
    """Return the configs that `target` supports for `layer`, which may be none."""
    if methods is None:
        methods = ["hadamard+gptq" if target is NATIVE and schemes is None else "gptq"]
    if schemes is None:
        schemes = (
            _NATIVE_SCHEMES
            if target is NATIVE
            else _GGUF_SCHEMES
            if target is GGUF
            else _list_integer_schemes(layer, target)
        )
    options = dict.fromkeys(
        parse_layer_config(*pair, activations) for pair in itertools.product(schemes, methods)
    )
    return [option for option in options if _is_supported(layer, option, target)]


def _is_supported(layer: Layer, option: LayerConfig, target: ExportTarget) -> bool:
    return option.scheme is None or not target.explain_unsupported_layer(LayerSpec.from_choice(layer, option))


def _list_integer_schemes(layer: Layer, target: ExportTarget) -> list[str]:
    """List each bit width with groups of 32, and with the first coarser group that `target` supports."""
    coarse_group = next(
        (g for g in ("g128", "g64") if _is_supported(layer, parse_layer_config(f"int4-{g}-asym"), target)),
        "row",
    )
    return [*(f"int{bits}-{group}-asym" for bits in range(2, 7) for group in ("g32", coarse_group)), "int8"]


def filter_near_budget(options: list[LayerConfig], bits: float, bits_below: int) -> list[LayerConfig]:
    """Keep the options from `bits_below` bits under the budget to two bits over it, and the widest ones."""
    widths = sorted({option.scheme.bits for option in options if option.scheme})
    if not widths:
        return options
    min_width = max(width for width in widths if width <= max(widths[0], math.floor(bits) - bits_below))
    selected_widths = [
        width for width in widths if min_width <= width <= bits + 2 or width in (min_width, widths[-1])
    ]
    return [option for option in options if option.scheme is None or option.scheme.bits in selected_widths]


def select_baselines(bits: float, activations: SchemeLike | None) -> list[LayerConfig]:
    """Return the common round-to-nearest schemes that are closest to `bits` per value."""
    shape = 4096, 4096
    baselines = [parse_layer_config(name, None, activations) for name in _BASELINE_SCHEMES]
    distances = {
        option: abs(8 * option.compute_stored_bytes(shape, 0, 0) / math.prod(shape) - bits)
        for option in baselines
    }
    return sorted(baselines, key=distances.__getitem__)[:_BASELINE_COUNT]
