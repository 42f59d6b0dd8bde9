"""The `Scheme` value type, and the function that builds and validates it."""

import numbers
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from workbench.schemes import html_repr, names
from workbench.schemes.elements import (
    SPECIALS,
    CodeBookFormat,
    ElementFormat,
    FittedFormat,
    FloatFormat,
    IntegerFormat,
    describe_element,
)
from workbench.schemes.presets import FULL_AXIS, PRESETS, Format, find_format

MAX_ROTATION_SIZE = 4096
_COMMON_OPTIONS = ("block", "scale_rule", "search", "rotate", "rounding", "seed")
_ROUNDING_LABELS = {
    "nearest": "to nearest",
    "toward_zero": "toward zero",
    "ties_away": "to nearest, ties away from zero",
}


class Options(TypedDict, total=False):
    """See docs/formats.md. An option given as None keeps its default."""

    group: int | str | None
    block: tuple[int, int] | None
    symmetric: bool | None
    scale: str | None
    scale_rule: str | None
    scale_levels: int | None
    search: bool | None
    rotate: int | None
    rounding: str | None
    seed: int | None
    bias: int | None
    specials: str | None
    levels: Sequence[float] | None


@dataclass(frozen=True, repr=False)
class Scheme:
    """An element format, a block shape, a scale format and a rounding mode. Created by `scheme`."""

    format: str
    element: ElementFormat
    block: tuple[int, int]  # rows and columns; -1 is the whole axis
    symmetric: bool
    scale: str
    scale_rule: str | None  # how a power-of-two scale is chosen
    scale_levels: int
    search: bool
    rotate: int  # the size of the Hadamard rotation; 0 for none
    rounding: str
    seed: int | None  # of stochastic rounding; None draws one on each call

    def __post_init__(self) -> None:
        str(self)  # torch.compile can read a cached property, but cannot trace its first use

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Rebuild the scheme from its name, as files do. Version 0.2.0 stored an unspecified seed as 0."""
        vars(self).update(vars(scheme(state["_name"])))

    @property
    def draws_seed(self) -> bool:
        """Whether each call draws a new seed from torch's generator."""
        return self.seed is None and self.rounding == "stochastic"

    @property
    def effective_scale_rule(self) -> str | None:
        """The rule that is applied. "floor" and "even" saturate, which would bias stochastic rounding."""
        saturates = self.scale_rule in ("floor", "even")
        return "rceil" if saturates and self.rounding == "stochastic" else self.scale_rule

    @property
    def effective_search(self) -> bool:
        """Whether a search runs. It would bias stochastic rounding by clipping and by selecting on noise."""
        return self.search and self.rounding != "stochastic"

    @property
    def bits(self) -> int:
        """The bit width of one element, excluding scales."""
        return self.element.bits

    @property
    def group(self) -> int:
        return self.block[1]

    @property
    def family(self) -> str:
        family = find_format(self.format).family
        return "int asym" if family == "int" and not self.symmetric else family

    @property
    def convention(self) -> str:
        return find_format(self.format).convention

    def levels(self) -> NDArray[np.float32]:
        """Return the element format's unscaled values in ascending order."""
        return self.element.levels()

    @cached_property
    def _changed_options(self) -> dict[str, Any]:
        defaults = _get_default_options(find_format(self.format))
        defaults["scale_rule"] = defaults["scale_rule"] or ("rceil" if self.scale == "e8m0" else None)
        current = vars(self) | vars(self.element) | {"levels": getattr(self.element, "values", None)}
        changed = {option for option in defaults if current[option] != defaults[option]}
        changed |= set() if self.format in PRESETS else {"block"}
        return {option: current[option] for option in defaults if option in changed}

    @cached_property
    def _name(self) -> str:
        return names.format_scheme_name(self.format, self._changed_options)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"scheme({self._name!r})"

    def _repr_html_(self) -> str:
        levels = None if isinstance(self.element, FittedFormat) else self.levels()
        return html_repr.render_card(self._name, self.family, describe_scheme(self), levels)

    def __hash__(self) -> int:
        return hash(self._name)


SchemeLike: TypeAlias = Scheme | str


def scheme(name: SchemeLike, **options: Unpack[Options]) -> Scheme:
    """Build a scheme from a format name, a scheme name or a scheme, overriding the given options.

    >>> scheme("int4", group=128, symmetric=False)
    scheme('int4-g128-asym')
    """
    if isinstance(name, Scheme) and not options:
        return name
    if not isinstance(name, Scheme | str):
        raise TypeError(f"scheme must be a name such as 'int4' or a Scheme, got {name!r}.")
    changes = [(option, _to_hashable(value)) for option, value in options.items()]
    return _build_scheme(str(name), repr(changes), *changes)


def describe_scheme(scheme: Scheme) -> dict[str, str]:
    """Return the labels and texts of the scheme's HTML representation."""
    scale = scheme.scale + (f" ({scheme.effective_scale_rule} rule)" if scheme.scale_rule else "")
    block = names.describe_block(scheme.block)
    if scheme.scale_levels == 1:
        scales = [f"one {scale} for {block}"]
    elif scheme.convention == "nvfp4":
        scales = [f"one {scale} for {block}", "times one f32 for the tensor"]
    else:
        scales = [f"one for {block}", "itself quantized"]
    if not scheme.symmetric:
        scales.append("with a zero point" if scheme.convention == "plain" else "with an offset")
    if scheme.effective_search:
        scales.append("searched for the least error")
    seed = "a new seed on each call" if scheme.seed is None else f"seed {scheme.seed}"
    properties = {
        "element": describe_element(scheme.element),
        "scales": ", ".join(scales),
        "rounding": _ROUNDING_LABELS.get(scheme.rounding, f"stochastic, {seed}"),
    }
    return properties | ({"rotation": f"Hadamard, {scheme.rotate} values at a time"} if scheme.rotate else {})


def _to_hashable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    is_container = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(map(_to_hashable, value)) if is_container else value


@lru_cache(maxsize=4096)
def _build_scheme(name: str, cache_key: str, *changes: tuple[str, Any]) -> Scheme:
    """Build and validate a scheme. `cache_key` distinguishes True, 1 and 1.0, which compare equal."""
    format_name, options = names.parse_scheme_name(name)
    base_format = find_format(format_name)
    overrides = {option: value for option, value in changes if value is not None}
    if unknown := [option for option, _ in changes if option not in Options.__annotations__]:
        raise ValueError(
            f"Unknown option {unknown[0]!r}. The options are: {', '.join(Options.__annotations__)}."
        )
    if "group" in overrides:
        if "block" in overrides:
            raise ValueError("Pass either group= or block=, not both: group=g means block=(1, g).")
        overrides["block"] = _convert_group_to_block(overrides.pop("group"))
    defaults, allowed = _get_default_options(base_format), (*_COMMON_OPTIONS, *base_format.adjustable)
    for option, value in (options | overrides).items():
        if option not in allowed and (option not in defaults or value != defaults[option]):
            raise ValueError(
                f"{format_name} does not support {option}={value!r}. "
                f"Its options are: group, {', '.join(allowed)}."
            )
    return _validate_options(format_name, base_format, defaults | options | overrides)


def _get_default_options(base_format: Format) -> dict[str, Any]:
    """Return the default of every option, in the order of the tokens in a scheme name."""
    element_options: dict[str, Any] = {"levels": None} if "levels" in base_format.adjustable else {}
    if isinstance(base_format.element, FloatFormat):
        element_options = {"bias": base_format.element.bias, "specials": base_format.element.specials}
    common_options = ("block", "symmetric", "scale", "scale_rule", "scale_levels", "search")
    return (
        element_options
        | {option: getattr(base_format, option) for option in common_options}
        | {"rotate": 0, "rounding": "nearest", "seed": None}
    )


def _validate_options(format_name: str, base_format: Format, options: dict[str, Any]) -> Scheme:
    symmetric, search = (
        bool(validate_choice(name, options[name], (True, False))) for name in ("symmetric", "search")
    )
    scale = validate_choice("scale", options["scale"], names.SCALES)
    scale_levels = int(validate_choice("scale_levels", options["scale_levels"], (1, 2)))
    rounding = validate_choice("rounding", options["rounding"], names.ROUNDINGS)
    seed = None if options["seed"] is None else validate_integer("seed", options["seed"], 0, 2**64 - 1)
    rotation_sizes = [0] + [1 << power for power in range(1, MAX_ROTATION_SIZE.bit_length())]
    rotate = int(validate_choice("rotate", options["rotate"], rotation_sizes))

    if base_format.convention == "tilekernels":
        validate_choice(f"{format_name}'s scale", scale, ("f32", "e8m0"))
    elif base_format.convention != "plain" and "scale" in base_format.adjustable:
        allowed_scales = ("f32",) if scale_levels == 2 else [name for name in names.SCALES if name != "e8m0"]
        validate_choice(f"{format_name}'s scale", scale, allowed_scales)
    scale_rule = options["scale_rule"]
    if scale == "e8m0":
        allowed_rules = (
            names.SCALE_RULES if symmetric and base_format.convention != "tilekernels" else ("rceil",)
        )
        scale_rule = validate_choice("scale_rule", scale_rule or "rceil", allowed_rules)
    elif scale_rule is not None:
        raise ValueError(
            f"scale_rule={scale_rule!r} requires power-of-two scales (scale='e8m0'), got scale={scale!r}."
        )

    element, block = _build_element(base_format, options), _validate_block(options["block"])
    seed = seed if rounding == "stochastic" else None
    return Scheme(
        format_name,
        element,
        block,
        symmetric,
        scale,
        scale_rule,
        scale_levels,
        search,
        rotate,
        rounding,
        seed,
    )


def _build_element(base_format: Format, options: dict[str, Any]) -> ElementFormat:
    element = base_format.element
    if isinstance(element, FloatFormat):
        specials = validate_choice("specials", options["specials"], SPECIALS)
        if specials == "ieee" and element.exponent_bits == 1:
            raise ValueError("specials='ieee' requires at least 2 exponent bits, got 1: use 'none' or 'nan'.")
        # The encoder computes in float32 and needs headroom above the largest exponent.
        bias = validate_integer("bias", options["bias"], max(0, (1 << element.exponent_bits) - 100), 100)
        return replace(element, bias=bias, specials=specials)
    if "levels" in base_format.adjustable:
        return _build_code_book(options["levels"])
    if base_format.convention == "plain" and not options["symmetric"]:
        return IntegerFormat.unsigned(element.bits)
    return element


def _build_code_book(levels: Any) -> CodeBookFormat:
    message = f"levels must be 2 to 256 distinct numbers within +-1e30, got {levels!r}."
    try:
        with np.errstate(over="ignore"):
            values = np.sort(np.array(levels, np.float32, ndmin=1))
    except (TypeError, ValueError):
        raise ValueError(message) from None
    if values.ndim != 1 or not 2 <= len(values) == len(set(values)) <= 256 or not (abs(values) <= 1e30).all():
        raise ValueError(message)
    return CodeBookFormat(tuple((values + np.float32(0)).tolist()))


def _convert_group_to_block(group: Any) -> tuple[int, int]:
    if group in ("row", "tensor"):
        return (1, FULL_AXIS) if group == "row" else (FULL_AXIS, FULL_AXIS)
    if not _is_block_dimension(group):
        raise ValueError(f"group must be a positive integer, -1, 'row' or 'tensor', got {group!r}.")
    return 1, int(group)


def _validate_block(block: Any) -> tuple[int, int]:
    if not (isinstance(block, tuple) and len(block) == 2 and all(map(_is_block_dimension, block))):
        raise ValueError(
            f"block must be (rows, columns), each positive or -1 for the whole axis, got {block!r}."
        )
    return int(block[0]), int(block[1])


def _is_block_dimension(value: Any) -> bool:
    return _is_integer(value) and (value > 0 or value == FULL_AXIS)


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def validate_integer(option: str, value: Any, low: int, high: int) -> int:
    if not (_is_integer(value) and low <= value <= high):
        raise ValueError(f"{option} must be an integer from {low} to {high}, got {value!r}.")
    return int(value)


def validate_choice(option: str, value: Any, allowed: Collection[Any]) -> Any:
    if value not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, allowed))}, got {value!r}.")
    return value
