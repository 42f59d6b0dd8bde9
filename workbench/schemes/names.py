"""Scheme names: a format name, then one token per option that differs from the format's default."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.schemes.elements import SPECIALS
from workbench.schemes.presets import FULL_AXIS

SCALES = ("bf16", "f32", "f16", "e4m3", "e8m0")
SCALE_RULES = ("floor", "ceil", "even", "rceil")
ROUNDINGS = ("nearest", "stochastic", "toward_zero", "ties_away")

_OPTION_TOKENS: dict[str, dict[str, Any]] = {
    "row": {"block": (1, FULL_AXIS)},
    "tensor": {"block": (FULL_AXIS, FULL_AXIS)},
    "asym": {"symmetric": False},
    "sym": {"symmetric": True},
    "search": {"search": True},
    "nosearch": {"search": False},
    "1level": {"scale_levels": 1},
    "2level": {"scale_levels": 2},
    **{token: {"scale": token} for token in SCALES},
    **{token: {"scale_rule": token} for token in SCALE_RULES},
    **{token: {"rounding": token} for token in ROUNDINGS},
    **{f"specials_{token}": {"specials": token} for token in SPECIALS},
}
_NUMERIC_OPTIONS = {"seed": "seed", "had": "rotate", "bias": "bias"}
_TOKEN_PATTERNS: dict[str, Any] = {
    r"g(\d+)": lambda group: {"block": (1, int(group))},
    r"(\d+|all)x(\d+|all)": lambda *dimensions: {"block": tuple(map(_parse_block_dimension, dimensions))},
    rf"({'|'.join(_NUMERIC_OPTIONS)})(\d+)": lambda token, number: {_NUMERIC_OPTIONS[token]: int(number)},
}


def format_block(block: tuple[int, int]) -> str:
    if block == (FULL_AXIS, FULL_AXIS):
        return "tensor"
    if block[0] == 1:
        return "row" if block[1] == FULL_AXIS else str(block[1])
    return "x".join("all" if dimension == FULL_AXIS else str(dimension) for dimension in block)


def format_scheme_name(format_name: str, options: Mapping[str, Any]) -> str:
    tokens = [format_name]
    for option, value in options.items():
        if option == "levels":
            tokens[0] += f"[{','.join(str(np.float32(level)).removesuffix('.0') for level in value)}]"
        elif option == "block":
            tokens.append("g" * format_block(value).isdigit() + format_block(value))
        elif option in _NUMERIC_OPTIONS.values():
            tokens += [f"{token}{value}" for token, name in _NUMERIC_OPTIONS.items() if name == option]
        else:
            tokens += [
                token for token, token_options in _OPTION_TOKENS.items() if token_options == {option: value}
            ]
    return "-".join(tokens)


def parse_scheme_name(name: str) -> tuple[str, dict[str, Any]]:
    match = re.fullmatch(r"([^-\[]*)(?:\[(.*)\])?(?:-(.*))?", name.strip().lower())
    if not match:
        return name, {}
    format_name, levels, tokens = match.groups()
    options: dict[str, Any] = {} if levels is None else {"levels": levels.split(",")}
    for token in [] if tokens is None else tokens.split("-"):
        token_options = _parse_token(token, name)
        if duplicates := token_options.keys() & options.keys():
            raise ValueError(f"The scheme name {name!r} sets {duplicates.pop()} twice.")
        options |= token_options
    return format_name, options


def _parse_block_dimension(dimension: str) -> int:
    return FULL_AXIS if dimension == "all" else int(dimension)


def _parse_token(token: str, name: str) -> dict[str, Any]:
    if token in _OPTION_TOKENS:
        return _OPTION_TOKENS[token]
    for pattern, build_options in _TOKEN_PATTERNS.items():
        if match := re.fullmatch(pattern, token):
            return dict(build_options(*match.groups()))
    raise ValueError(
        f"Unknown token {token!r} in the scheme name {name!r}. The format may be followed by: "
        f"g128, 128x128, seed1, had32, bias7, {', '.join(_OPTION_TOKENS)}."
    )


def describe_block(block: tuple[int, int]) -> str:
    labels = {(1, FULL_AXIS): "each row", (FULL_AXIS, 1): "each column", (FULL_AXIS, FULL_AXIS): "the tensor"}
    rows, columns = ("all" if dimension == FULL_AXIS else dimension for dimension in block)
    return labels.get(block, f"every {columns} values" if rows == 1 else f"every block of {rows} x {columns}")
