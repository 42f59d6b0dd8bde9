"""Convert a plan to and from a table, and a CSV or JSON file that a spreadsheet can edit."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.methods.layer_config import DENSE, LayerConfig, parse_layer_config
from workbench.models.loading.layers import Layer, select_body_layers
from workbench.ops.seeds import pin_seed
from workbench.schemes import SchemeLike
from workbench.sources.csv_table import read_table_cells
from workbench.sources.roles import Role
from workbench.storage import FileType, write_file
from workbench.storage.csv_escaping import escape_cell, unescape_cell

FORMAT_VERSION = 2
SUFFIXES = (".csv", ".json")
CHOICE_COLUMNS = ["scheme", "method", "activations"]
SIZE_COLUMNS = ["rows", "columns", "channels", "dense_bits", "counted"]
COLUMNS = ["layer", *CHOICE_COLUMNS, "bits_per_value", *SIZE_COLUMNS, "calibration"]
REVISION_COLUMNS = ["repository", "revision"]  # since version 2; empty unless the model is from the hub
_DEFAULT_SEED = 0  # for a stochastic scheme whose cell names none, as in every version 1 file


def pin_weight_seed(config: LayerConfig, seed: int) -> LayerConfig:
    """Give an unseeded stochastic weight scheme this seed. Activations keep drawing one on each call."""
    if config.scheme is None or not config.scheme.draws_seed:
        return config
    return replace(config, scheme=pin_seed(config.scheme, seed))


def select_counted_layers(layers: list[Layer]) -> list[Layer]:
    """Return the layers that count toward a plan's size, unquantizable ones included and tied ones once."""
    body, counted = set(select_body_layers(layers)), dict[str, Layer]()
    for layer in layers:
        is_unquantizable = layer.skip_reason and not (
            layer.is_head or layer.is_adapter or layer.role is Role.EMBEDDING
        )
        is_weight = layer.block or layer.role is not Role.OTHER or "weight" in layer.name
        if (layer in body or (is_unquantizable and is_weight)) and counted.keys().isdisjoint(layer.tied_to):
            counted[layer.name] = layer
    return list(counted.values())


def build_table(
    layers: list[Layer], choices: Mapping[str, LayerConfig], calibration: str = ""
) -> pd.DataFrame:
    """Build a row for each layer in `choices`, and a dense row for every other body or counted layer."""
    counted = set(select_counted_layers(layers))
    listed, rows = counted | set(select_body_layers(layers)), []
    for layer in layers:
        if layer.name in choices or layer in listed:
            cells = format_choice_cells(choices.get(layer.name, LayerConfig(None)))
            sizes = *layer.shape, layer.input_channel_count, 8 * layer.dtype.itemsize, int(layer in counted)
            rows.append((layer.name, *cells, 0.0, *sizes, calibration))
    return pd.DataFrame(rows, columns=COLUMNS)


def format_choice_cells(config: LayerConfig) -> tuple[str, str, str]:
    return str(config.scheme or DENSE), config.method, str(config.activations or "")


def parse_choices(
    table: pd.DataFrame, method: str | None = None, activations: SchemeLike | None = None
) -> dict[str, LayerConfig]:
    """Return each row's config by layer name. `method` and `activations` fill in for rows that name none."""
    require_columns(table, ["layer", "scheme"])
    names = [str(normalize_cell(name) or "") for name in table["layer"].astype("string")]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"The plan has more than one row for {duplicates[0]!r}.")
    cells = table.reindex(columns=CHOICE_COLUMNS).to_numpy(object).tolist()
    return {
        name: parse_choice_cells(name, row, method, activations)
        for name, row in zip(names, cells, strict=True)
    }


def parse_choice_cells(
    layer_name: str, cells: list[Any], method: str | None = None, activations: SchemeLike | None = None
) -> LayerConfig:
    scheme, row_method, row_activations = map(normalize_cell, cells)
    try:
        if scheme is None:
            raise ValueError(f"The scheme is empty; write {DENSE!r} to leave the layer unquantized.")
        method = method if row_method in (None, "rtn") else row_method
        return pin_weight_seed(
            parse_layer_config(scheme, method, row_activations or activations), _DEFAULT_SEED
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"In the plan's row for {layer_name}: {error}") from None


def normalize_cell(cell: Any) -> Any:
    """Collapse whitespace, and return None for an empty cell."""
    if isinstance(cell, str):
        return " ".join(cell.split()) or None
    return None if pd.isna(cell) else cell


def require_columns(table: pd.DataFrame, names: list[str]) -> None:
    if missing := [name for name in names if name not in table]:
        raise ValueError(f"A plan's table must have a column {missing[0]!r} in its header row.")


def write_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> Path:
    plan_path = validate_plan_path(path)
    # Parsing adds the seed to the name of a stochastic scheme.
    scheme_names = [format_choice_cells(config)[0] for config in parse_choices(table).values()]
    stored = table.assign(scheme=scheme_names, format_version=FORMAT_VERSION)
    for name in ("layer", *CHOICE_COLUMNS, "calibration", *REVISION_COLUMNS):
        stored[name] = [str(normalize_cell(cell) or "") for cell in stored[name]]
    with write_file(plan_path, PLAN_FILE) as temporary_path:
        if plan_path.suffix.lower() == ".json":
            stored.to_json(temporary_path, orient="records", indent=1)
        else:
            stored.map(escape_cell).to_csv(temporary_path, index=False, encoding="utf-8-sig")
    return plan_path


def _read_cells(path: Path) -> pd.DataFrame:
    if path.suffix.lower() == ".csv":
        table = read_table_cells(path).map(unescape_cell)
    else:
        table = pd.read_json(path.absolute(), orient="records", dtype=False, encoding="utf-8-sig")
    return table.rename(columns=lambda name: str(name).strip().lower()).map(normalize_cell).dropna(how="all")


def _is_plan_file(path: Path) -> bool:
    return {"layer", "scheme", "format_version"} <= set(_read_cells(path).columns)


PLAN_FILE = FileType("a plan", _is_plan_file)


def read_table(path: str | os.PathLike[str]) -> pd.DataFrame:
    plan_path = validate_plan_path(path)
    try:
        return _convert_column_types(_read_cells(plan_path))
    except ValueError as error:
        raise ValueError(f"Cannot read {plan_path} as a plan. {error}") from None


def _convert_column_types(table: pd.DataFrame) -> pd.DataFrame:
    require_columns(table, ["format_version"])
    versions = set(_parse_numeric_column(table, "format_version").dropna())
    if unknown := versions - set(range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"Its format is version {max(unknown):g}, and this release reads 1 to {FORMAT_VERSION}: upgrade."
        )
    require_columns(table, [name for name in COLUMNS if name != "bits_per_value"])
    for name in SIZE_COLUMNS:
        table[name] = _parse_numeric_column(table, name)
        if (invalid_rows := table[table[name] % 1 != 0]).size:
            raise ValueError(f"In the row for {invalid_rows['layer'].iloc[0]}, {name} must be an integer.")
    typed = (
        table.reindex(columns=[*COLUMNS, *REVISION_COLUMNS])
        .astype(object)
        .fillna("")
        .astype(dict.fromkeys(SIZE_COLUMNS, int))
    )
    text_columns = ["layer", *CHOICE_COLUMNS, "calibration", *REVISION_COLUMNS]
    return typed.astype(dict.fromkeys(text_columns, str)).reset_index(drop=True)


def _parse_numeric_column(table: pd.DataFrame, column: str) -> "pd.Series[float]":
    return pd.to_numeric(table[column], errors="coerce")


def validate_plan_path(path: str | os.PathLike[str]) -> Path:
    plan_path = Path(path).expanduser()
    if plan_path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"A plan's path must end in .csv or .json, got {plan_path.name}.")
    return plan_path
