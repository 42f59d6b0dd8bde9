"""Expansion of formats, bit widths and group sizes into schemes."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias

from workbench.methods.layer_config import LayerConfig, parse_layer_config
from workbench.ops.seeds import pin_seed
from workbench.schemes import PRESETS, Scheme, SchemeLike, names, scheme
from workbench.schemes.presets import find_format

Group: TypeAlias = int | str | tuple[int, int]
Trial = Scheme | LayerConfig  # a LayerConfig has a method other than round-to-nearest

DEFAULT_FORMATS = (
    *("int", "int-asym", "fp", "mxfp4", "mxfp6", "mxfp8", "nvfp4", "nf4", "nf4-2level"),
    *("q4_0", "iq4_nl", "q4_k", "q5_0", "q8_0"),
    # Fitting a code book costs as much as twenty other schemes, so it is included only where it gains 1 dB.
    *("lloyd2-g32", "lloyd3-g32"),
)
DEFAULT_BITS = (2, 3, 4, 5, 6, 8)
DEFAULT_GROUPS = (32, 64, 128, -1)
MAX_SCHEMES = 10_000
# For stochastic rounding without seed=. It is a constant, so that a rerun reproduces and resumes a table.
MEASUREMENT_SEED = 0
# The formats of each family, by bit width.
_FAMILIES = {
    "int": {bits: [f"int{bits}"] for bits in range(2, 9)},
    "lloyd": {bits: [f"lloyd{bits}"] for bits in range(1, 9)},
    "fp": {
        3: ["e2m0"],
        4: ["e2m1", "e3m0"],
        5: ["e2m2", "e3m1"],
        6: ["e2m3", "e3m2"],
        7: ["e3m3", "e4m2"],
        8: ["e4m3", "e5m2"],
    },
}
_FAMILY_WIDTHS_MESSAGE = ", ".join(
    f"{name} has {min(widths)} to {max(widths)} bits" for name, widths in _FAMILIES.items()
)


def to_list(values: Any) -> list[Any]:
    """Convert an iterable to a list, or wrap a string or a scalar in one."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def to_bounded_list(values: Any) -> list[Any]:
    """Apply `to_list`, but raise without exhausting an iterable of more than `MAX_SCHEMES` items."""
    is_iterable = isinstance(values, Iterable) and not isinstance(values, str)
    items = to_list(islice(values, MAX_SCHEMES + 1) if is_iterable else values)
    _check_scheme_count(len(items))
    return items


def _check_scheme_count(scheme_count: int) -> None:
    if scheme_count > MAX_SCHEMES:
        raise ValueError(f"The grid has more than the limit of {MAX_SCHEMES:,} schemes; sweep it in parts.")


def expand_grid(
    formats: Iterable[SchemeLike] | None = None,
    bits: Iterable[int] | None = None,
    groups: Iterable[Group] | None = None,
    schemes: Iterable[SchemeLike] | None = None,
) -> list[Scheme]:
    """Return the grid's schemes, then `schemes`, without duplicates. `schemes` alone disables the grid."""
    expanded = []
    if schemes is None or any(axis is not None for axis in (formats, bits, groups)):
        blocks = to_bounded_list(DEFAULT_GROUPS if groups is None else groups)
        for name in _expand_formats(formats, bits):
            expanded += _expand_groups(name, blocks)
            _check_scheme_count(len(expanded))
    expanded += [] if schemes is None else map(scheme, to_bounded_list(schemes))
    _check_scheme_count(len(expanded))
    if not expanded:
        raise ValueError("There is no scheme to sweep: formats, bits, groups and schemes must not be empty.")
    return list(dict.fromkeys(expanded))


def build_trials(methods: Iterable[str] | None = None, **axes: Any) -> list[Trial]:
    """Combine each scheme of `expand_grid` with each method. Entries like "int4 + gptq" keep their own."""
    method_specs = [trial for trial in axes.get("schemes", ()) if "+" in str(trial).rpartition("]")[2]]
    if method_specs:
        axes["schemes"] = [trial for trial in axes["schemes"] if trial not in method_specs]
    schemes = expand_grid(**axes) if not method_specs or any(axes.values()) else []
    if methods is None and not method_specs:
        return list(schemes)
    if not (method_names := to_list("rtn" if methods is None else methods)):
        raise ValueError("methods must not be empty; pass 'rtn' for round-to-nearest.")
    configs = [
        *(parse_layer_config(trial, method) for trial in schemes for method in method_names),
        *map(parse_layer_config, method_specs),
    ]
    if unsupported_configs := [trial for trial in configs if trial.activations or not trial.scheme]:
        raise ValueError(
            f"schemes must quantize only weights, got {unsupported_configs[0]}; use evaluate for it."
        )
    return list(
        dict.fromkeys(get_trial_scheme(trial) if trial.method == "rtn" else trial for trial in configs)
    )


def get_trial_scheme(trial: Trial) -> Scheme:
    trial_scheme = trial.scheme if isinstance(trial, LayerConfig) else trial
    assert trial_scheme is not None
    return trial_scheme


def pin_trial_seed(trial: Trial) -> Trial:
    """Return the trial with a fixed seed for measurement. Tables use the name of the unpinned trial."""
    if not get_trial_scheme(trial).draws_seed:
        return trial
    pinned = pin_seed(get_trial_scheme(trial), MEASUREMENT_SEED)
    return replace(trial, scheme=pinned) if isinstance(trial, LayerConfig) else pinned


def _expand_formats(formats: Iterable[SchemeLike] | None, bits: Iterable[int] | None) -> list[SchemeLike]:
    widths = to_bounded_list(DEFAULT_BITS if bits is None else bits)
    requested_formats = None if formats is None else to_bounded_list(formats)
    if requested_formats is None:
        expanded = [member for name in DEFAULT_FORMATS for member in _expand_family(name, widths)]
        expanded = [name for name in expanded if scheme(name).bits in widths]
    else:
        expanded = []
        for name in requested_formats:
            if widths and not _expand_family(name, widths):
                raise ValueError(f"Format {name} supports none of bits={widths}: {_FAMILY_WIDTHS_MESSAGE}.")
            expanded += _expand_family(name, widths)
    covered_widths = {scheme(name).bits for name in expanded}
    # Formats that name their own width ignore `bits`, so only a grid that expands must use every width.
    if (
        bits is not None
        and expanded != requested_formats
        and (unused_widths := [width for width in widths if width not in covered_widths])
    ):
        raise ValueError(f"None of these formats has {unused_widths[0]!r} bits: {_FAMILY_WIDTHS_MESSAGE}.")
    return expanded


def _expand_family(name: SchemeLike, widths: list[int]) -> list[SchemeLike]:
    """Return a family's formats at `widths`, with the name's options appended, or `[name]` for a format."""
    family, dash, options = str(name).strip().lower().partition("-")
    if family not in _FAMILIES:
        return [name]
    return [member + dash + options for width in widths for member in _FAMILIES[family].get(width, [])]


def _expand_groups(name: SchemeLike, groups: list[Group]) -> list[Scheme]:
    base = scheme(name)
    has_explicit_block = isinstance(name, str) and "block" in names.parse_scheme_name(name)[1]
    if base.format in PRESETS or has_explicit_block or base.block != find_format(base.format).block:
        return [base]
    return [
        scheme(base, block=group) if isinstance(group, tuple | list) else scheme(base, group=group)
        for group in groups
    ]
