"""Controls that edit a scheme. The scheme is the only state: a control changes it, then all display it."""

from typing import Any

import ipywidgets

from workbench.schemes import PRESETS, Scheme, names, scheme
from workbench.schemes.elements import FloatFormat
from workbench.schemes.presets import FULL_AXIS, find_format
from workbench.sweeps.grid import expand_grid
from workbench.widgets.components import add_css_class, create_row

BIT_RANGES = {"int": (2, 8), "int-asym": (2, 8), "fp": (3, 8), "lloyd": (1, 8)}
GROUPS: dict[str, Any] = {
    **{str(size): size for size in (8, 16, 32, 64, 128, 256, 512)},
    "row": FULL_AXIS,
    "32x32": (32, 32),
    "128x128": (128, 128),
    "tensor": (FULL_AXIS, FULL_AXIS),
}
SCALES = [
    *(scale for scale in names.SCALES if scale != "e8m0"),
    *(f"e8m0 {rule}" for rule in names.SCALE_RULES),
]
ROTATIONS = {"none": 0, **{f"Hadamard {size}": size for size in (16, 32, 64, 128, 256)}}


class SchemeControls:
    def __init__(self) -> None:
        self.format = ipywidgets.Dropdown(description="format")
        self.bits = ipywidgets.IntSlider(description="bits")
        self.exponent = ipywidgets.IntSlider(
            description="exponent", tooltip="How many of a float's bits are its exponent"
        )
        self.group = ipywidgets.SelectionSlider(
            description="group", options=GROUPS, tooltip="The values that share a scale"
        )
        self.scale = ipywidgets.Dropdown(description="scale", tooltip="The type that scales are stored in")
        self.rounding = ipywidgets.Dropdown(
            description="rounding", options={name.replace("_", " "): name for name in names.ROUNDINGS}
        )
        self.rotation = ipywidgets.Dropdown(description="rotation")
        self.search = ipywidgets.Checkbox(description="search for scales")
        self.name = ipywidgets.Text(
            description="scheme", continuous_update=False, tooltip="Type any scheme's name, then Enter"
        )
        first_row = self.format, self.bits, self.exponent, self.group
        second_row = self.scale, self.rounding, self.rotation, self.search
        self.widgets = [*first_row, *second_row, add_css_class(self.name, "wb-name")]
        self.rows = [create_row(*first_row), create_row(*second_row)]
        add_css_class(self.group, "wb-group")

    def apply_edit(self, current: Scheme, control: Any) -> Scheme:
        """Return `current` with the value of `control` applied."""
        value = control.value
        if control is self.name:
            return scheme(value)
        if control is self.format and value not in BIT_RANGES:
            return current if value == current.format else _inherit_options(current, scheme(value))
        if control is self.exponent:
            return _inherit_options(current, scheme(f"e{value}m{current.bits - 1 - value}"))
        if control in (self.format, self.bits):
            low, high = BIT_RANGES[self.format.value]
            default_scheme = expand_grid(
                [self.format.value], [min(max(self.bits.value, low), high)], [FULL_AXIS]
            )[0]
            return _inherit_options(current, default_scheme)
        if control is self.scale:
            return _replace_scale(current, value)
        if control is self.group:
            return scheme(current, block=value) if isinstance(value, tuple) else scheme(current, group=value)
        option: Any = {self.rounding: "rounding", self.rotation: "rotate", self.search: "search"}[control]
        return scheme(current, **{option: value})

    def show_scheme(self, current: Scheme) -> None:
        """Set every control from `current`. A non-standard value is an extra option while it is in use."""
        family, element = _get_format_option(current), current.element
        _set_options(self.format, {name: name for name in [*BIT_RANGES, *PRESETS, family]}, family)
        _set_slider(self.bits, current.bits, BIT_RANGES.get(family))
        exponent = element.exponent_bits if isinstance(element, FloatFormat) else 0
        _set_slider(self.exponent, exponent, (1, current.bits - 1) if family == "fp" else None)
        group = current.group if current.block[0] == 1 else current.block
        _set_options(
            self.group,
            dict(
                sorted((GROUPS | {names.format_block(current.block): group}).items(), key=_get_group_sort_key)
            ),
            group,
        )
        self.group.disabled = family in PRESETS
        scales = [scale for scale in SCALES if _supports_scale(current, scale)]
        _set_options(self.scale, {scale: scale for scale in scales}, _get_scale_label(current))
        self.scale.disabled = len(scales) == 1
        _set_options(
            self.rotation,
            ROTATIONS | {f"Hadamard {current.rotate}": current.rotate} if current.rotate else ROTATIONS,
            current.rotate,
        )
        self.rounding.value, self.search.value, self.name.value = (
            current.rounding,
            current.search,
            str(current),
        )


def _get_format_option(current: Scheme) -> str:
    """Return the format dropdown's option for `current`."""
    if current.format in PRESETS or current.format in ("codebook", "e5m6"):
        return current.format
    return {"int": "int", "int asym": "int-asym", "float": "fp", "code book": "lloyd"}[current.family]


def _inherit_options(old: Scheme, new: Scheme) -> Scheme:
    """Return `new` with the applicable options of `old`. A preset keeps its own block and scale."""
    uses_search = find_format(new.format).search or (old.search and not find_format(old.format).search)
    new = scheme(new, rounding=old.rounding, seed=old.seed, rotate=old.rotate, search=uses_search)
    if new.format in PRESETS:
        return new
    new = scheme(new, block=old.block)
    keeps_scale = old.format not in PRESETS and _supports_scale(new, _get_scale_label(old))
    return _replace_scale(new, _get_scale_label(old)) if keeps_scale else new


def _get_scale_label(current: Scheme) -> str:
    return f"{current.scale} {current.scale_rule}" if current.scale_rule else current.scale


def _replace_scale(current: Scheme, label: str) -> Scheme:
    name, options = names.parse_scheme_name(str(current))
    scale, _, rule = label.partition(" ")
    options |= {"scale": scale, "scale_rule": rule or None}
    return scheme(name, **options)


def _supports_scale(current: Scheme, scale: str) -> bool:
    try:
        _replace_scale(current, scale)
    except ValueError:
        return False
    return True


def _get_group_sort_key(entry: tuple[str, Any]) -> tuple[int, float, float]:
    rows, columns = entry[1] if isinstance(entry[1], tuple) else (1, entry[1])
    return rows != 1, rows if rows > 0 else float("inf"), columns if columns > 0 else float("inf")


# The browser replies to a range change with the slider's current position. So a range and a value are never
# sent in one message: they could be applied in either order, and the reply could carry a stale value.


def _set_options(control: Any, options: dict[str, Any], value: Any) -> None:
    if control.options != options:
        index = min(list(options.values()).index(value), len(control.options) - 1) if control.options else 0
        if control.options:
            control.index = index
        with control.hold_sync():
            control.options = options
            control.index = index
    control.value = value


def _set_slider(slider: Any, value: int, value_range: tuple[int, int] | None) -> None:
    """Set a slider's value and range. With no `value_range`, the slider is disabled at `value`."""
    low, high = value_range or (min(value, 1), max(value, 8))
    slider.min, slider.max = min(low, slider.min), max(high, slider.max)
    slider.value = value
    slider.min, slider.max, slider.disabled = low, high, value_range is None
