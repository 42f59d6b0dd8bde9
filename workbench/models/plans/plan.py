"""A plan assigns a weight scheme, a calibration method and an activation scheme to each layer."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from torch import nn

from workbench.methods.layer import CalibratedWeight
from workbench.methods.layer_config import DENSE, LayerConfig
from workbench.models.loading.adapters import strip_wrapper_names
from workbench.models.loading.batches import Batch
from workbench.models.loading.layers import Layer, find_layers, select_body_layers
from workbench.models.loading.pretrained import get_pinned_name
from workbench.models.plans import plan_table
from workbench.models.plans.arguments import parse_choice, validate_defaults_apply
from workbench.models.plans.plan_table import CHOICE_COLUMNS, COLUMNS, REVISION_COLUMNS, SIZE_COLUMNS
from workbench.ops.seeds import draw_seed
from workbench.schemes import Scheme, SchemeLike

ResultKey: TypeAlias = tuple[str, LayerConfig]  # a layer's name and a candidate config for it
Results: TypeAlias = Mapping[ResultKey, CalibratedWeight]


@dataclass(frozen=True, eq=False)
class Provenance:
    """The results and measurements attached to a plan, so that nothing is calibrated twice. Never saved."""

    fingerprint: str  # of the model
    batch: Batch | None  # the calibration data
    results: Results
    choices: Mapping[str, LayerConfig] = field(default_factory=dict)  # the configs that `tables` measure
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)


class Plan:
    """A config for each layer, from `recommend` or `load_plan`. Edit `table` in place, or call `edit`."""

    def __init__(self, table: pd.DataFrame, provenance: Provenance | None = None) -> None:
        plan_table.require_columns(table, [name for name in COLUMNS if name != "bits_per_value"])
        self._table = table.assign(**{name: "" for name in REVISION_COLUMNS if name not in table})
        self.provenance = provenance

    @property
    def table(self) -> pd.DataFrame:
        """One row per layer. The editable columns are `scheme`, `method` and `activations`."""
        table = self._table
        table["bits_per_value"] = [8 * size for size in self._compute_layer_bytes()] / (
            table["rows"] * table["columns"]
        )
        return table

    @property
    def choices(self) -> dict[str, LayerConfig]:
        return plan_table.parse_choices(self._table)

    @property
    def quantized_choices(self) -> dict[str, LayerConfig]:
        """`choices` without the dense layers."""
        return {name: config for name, config in self.choices.items() if config.scheme}

    @property
    def calibration(self) -> str:
        """A description of the calibration data; empty if none has been chosen."""
        return self._get_first_cell("calibration")

    @property
    def revision(self) -> str:
        """The commit hash of the hub model that the plan was made for, or an empty string."""
        return self._get_first_cell("revision")

    @property
    def pinned_name(self) -> str:
        """The hub model as owner/model@commit, or an empty string."""
        return self.revision and f"{self._get_first_cell('repository')}@{self.revision}"

    def _get_first_cell(self, column: str) -> str:
        return str(next(filter(None, map(plan_table.normalize_cell, self._table[column])), ""))

    @property
    def nbytes(self) -> int:
        """The stored size of the counted weights, including scales, zero points and dense layers."""
        plan_table.parse_choices(self._table)  # raises for an invalid cell
        return int(
            sum(
                size
                for size, is_counted in zip(self._compute_layer_bytes(), self._table["counted"], strict=True)
                if is_counted
            )
        )

    @property
    def bits_per_value(self) -> float:
        element_count = int((self._table["rows"] * self._table["columns"] * self._table["counted"]).sum())
        return 8 * self.nbytes / element_count if element_count else math.nan

    @property
    def is_measured(self) -> bool:
        """Whether the plan came from `recommend` and has not been edited since."""
        return (
            self.provenance is not None
            and bool(self.provenance.tables)
            and self.provenance.choices == self.choices
        )

    @property
    def comparison(self) -> pd.DataFrame:
        """Bits, KL and speed of the plan, in the first row, and of uniform schemes."""
        return self._get_measured_table("comparison")

    @property
    def sensitivity(self) -> pd.DataFrame:
        """Each layer's contribution to the KL, as predicted on the calibration data."""
        return self._get_measured_table("sensitivity")

    @property
    def kl(self) -> float:
        return float(self.comparison["kl"].iloc[0])

    @property
    def kl_se(self) -> float:
        return float(self.comparison["kl_se"].iloc[0])

    def edit(
        self,
        layers: str,
        scheme: SchemeLike | None = None,
        method: str | None = None,
        activations: SchemeLike | None = None,
    ) -> "Plan":
        """Return a copy with these values for the layers that match a pattern such as "*.v_proj"."""
        edited = Plan(self._table, self.provenance)
        matches = self._table["layer"].map(lambda name: name == layers or matches_pattern(name, layers))
        if not matches.any():
            raise ValueError(
                f"The plan has no layer that matches {layers!r}.{_suggest_name(layers, self.choices)}"
            )
        for column, cell in zip(CHOICE_COLUMNS, (scheme, method, activations), strict=True):
            if cell is not None:
                edited._table.loc[matches, column] = str(cell)
        if scheme is not None:
            parse_choice(scheme)
        choices = edited.choices.values()
        if not any(config.scheme for config, is_edited in zip(choices, matches, strict=True) if is_edited):
            validate_defaults_apply([], method, activations)
        edited._table[CHOICE_COLUMNS] = [
            plan_table.format_choice_cells(config) for config in edited.choices.values()
        ]
        return edited

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the table as CSV or JSON, by the path's suffix. A failure leaves `path` unchanged."""
        plan_table.parse_choices(self._table)
        return plan_table.write_table(self.table, path)

    def report_tables(self) -> list[pd.DataFrame]:
        measured = [self.comparison, self.sensitivity] if self.is_measured else []
        return [*measured, self.table.copy()]

    def __repr__(self) -> str:
        counts = Counter(map(str, self.choices.values())).most_common()
        return "\n".join(
            [f"Plan: {self._format_summary()}", *(f"{count:5} x {name}" for name, count in counts)]
        )

    def _repr_html_(self) -> str:
        groups = self.table.groupby(CHOICE_COLUMNS, sort=False, dropna=False)
        parts = [groups.agg(layers=("layer", "size")).reset_index().sort_values("layers", ascending=False)]
        if self.is_measured:
            shown_columns = ["scheme", "method", "bits_per_value", "file_megabytes", "kl", "kl_se", "top1"]
            parts.insert(0, self.comparison.filter(regex=f"^({'|'.join(shown_columns)})$|_per_s$"))
        tables = (part.to_html(index=False, float_format="{:,.4g}".format, border=0) for part in parts)
        return f"<p><b>Plan:</b> {self._format_summary()}</p>{''.join(tables)}"

    def _format_summary(self) -> str:
        kl_summary = f", KL {self.kl:.3g} ± {self.kl_se:.2g}" if self.is_measured else ""
        layers = f"{len(self._table):,} layer{'s' * (len(self._table) != 1)}"
        return f"{layers} at {self.bits_per_value:.3f} bits a value{kl_summary}"

    def _get_measured_table(self, name: str) -> pd.DataFrame:
        if self.provenance is None or not self.is_measured:
            raise ValueError(
                "This plan was edited or loaded, so it has no measurements; call evaluate(model, plan)."
            )
        return self.provenance.tables[name].copy()

    def _compute_layer_bytes(self) -> list[float]:
        """Return each row's size. An invalid row gives NaN, so that `table` can be read to correct it."""
        sizes = []
        for name, *cells in self._table[["layer", *CHOICE_COLUMNS, *SIZE_COLUMNS]].to_numpy(object).tolist():
            try:
                rows, columns, channels, dense_bits, _ = map(int, cells[3:])
                size = plan_table.parse_choice_cells(name, cells[:3]).compute_stored_bytes(
                    (rows, columns), channels, dense_bits
                )
                sizes.append(float(size))
            except ValueError:
                sizes.append(math.nan)
        return sizes


PlanLike: TypeAlias = Plan | pd.DataFrame | Mapping[str, Any] | LayerConfig | SchemeLike | os.PathLike[str]


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """Read a file that `Plan.save` wrote, including one that a spreadsheet has saved since."""
    plan = Plan(plan_table.read_table(path))
    if not plan.choices:
        raise ValueError(f"The plan in {os.fspath(path)} has no rows.")
    return plan


def is_plan_path(plan: Any) -> bool:
    return isinstance(plan, os.PathLike) or (
        isinstance(plan, str) and plan.lower().endswith(plan_table.SUFFIXES)
    )


def load_if_file(plan: Any) -> Any:
    return load_plan(plan) if is_plan_path(plan) else plan


def get_recorded_names(plans: Iterable[Any]) -> list[str]:
    """Return the pinned hub names of the models that `plans` were made for."""
    return [plan.pinned_name for plan in plans if isinstance(plan, Plan) and plan.revision]


def matches_pattern(name: str, pattern: str) -> bool:
    """Match `name` against a glob. A layer that PEFT wraps also matches by its original name."""
    return fnmatchcase(name, pattern) or fnmatchcase(strip_wrapper_names(name), pattern)


def resolve_plan(
    model: nn.Module,
    plan: PlanLike,
    method: str | None = None,
    activations: SchemeLike | None = None,
    overrides: Mapping[str, LayerConfig] | None = None,
    seed: int | None = None,
) -> Plan:
    """Convert `plan` to a `Plan`, and validate it against the model's layers.

    A scheme covers every layer but the head. A dict gives schemes by layer name or by a pattern such as
    "*.v_proj", and later entries take precedence. `method` and `activations` are defaults for schemes that
    name none, and `overrides` is applied last. Unseeded stochastic schemes get `seed`, or a random one.
    """
    layers, provenance, calibration = find_layers(model), None, ""
    plan = load_if_file(plan)
    if isinstance(plan, Plan):
        provenance, plan = plan.provenance, plan.table
    if isinstance(plan, pd.DataFrame):
        wrapped_names = {strip_wrapper_names(layer.name): layer.name for layer in layers}
        rows = plan_table.parse_choices(plan, method, activations)
        configs = {wrapped_names.get(name, name): row for name, row in rows.items()}
        _validate_layer_names(configs, layers)
        _validate_table(plan, configs, layers)
        calibration = next(filter(None, map(plan_table.normalize_cell, plan.get("calibration", []))), "")
    elif isinstance(plan, Mapping):
        configs = {}
        for pattern, entry in plan.items():
            configs |= dict.fromkeys(
                _match_layer_names(pattern, layers), parse_choice(entry, method, activations)
            )
        _validate_layer_names(configs, layers)
    elif isinstance(plan, LayerConfig | Scheme | str):
        configs = dict.fromkeys(
            (layer.name for layer in select_body_layers(layers)), parse_choice(plan, method, activations)
        )
    else:
        raise TypeError(f"plan must be a scheme, a Plan, its table, its file or a dict, got {plan!r}.")
    if any(config.scheme for config in configs.values()):
        validate_defaults_apply(configs.values(), method, activations)
    configs |= overrides or {}
    if any(config.scheme and config.scheme.draws_seed for config in configs.values()):
        seed = draw_seed() if seed is None else seed
        configs = {name: plan_table.pin_weight_seed(config, seed) for name, config in configs.items()}
    repository, _, revision = get_pinned_name(model).partition("@")
    table = plan_table.build_table(layers, configs, calibration)
    return Plan(table.assign(repository=repository, revision=revision), provenance)


def _match_layer_names(pattern: str, layers: list[Layer]) -> list[str]:
    """Return the names that `pattern` selects. The head is selected only by its exact name."""
    names = [layer.name for layer in select_body_layers(layers) if matches_pattern(layer.name, pattern)]
    return (
        names or [layer.name for layer in layers if strip_wrapper_names(layer.name) == pattern] or [pattern]
    )


def _validate_layer_names(choices: Mapping[str, LayerConfig], layers: list[Layer]) -> None:
    layers_by_name = {layer.name: layer for layer in layers}
    for name, config in choices.items():
        if name not in layers_by_name:
            raise ValueError(
                f"The plan has a layer {name!r}, and the model has none.{_suggest_name(name, layers_by_name)}"
            )
        if config.scheme and (skip_reason := layers_by_name[name].skip_reason):
            raise ValueError(f"The plan gives {name} a scheme, but it cannot be quantized: {skip_reason}.")


def _validate_table(table: pd.DataFrame, choices: Mapping[str, LayerConfig], layers: list[Layer]) -> None:
    """Raise if the table lacks a layer or has other shapes, as when truncated or made for another model."""
    if missing := [layer.name for layer in select_body_layers(layers) if layer.name not in choices]:
        raise ValueError(
            f"The plan has no row for {len(missing)} of the model's layers, such as {missing[0]}; "
            f"give a layer the scheme {DENSE!r} to leave it unquantized."
        )
    if "rows" in table and "columns" in table:
        shapes = {layer.name: layer.shape for layer in layers}
        for name, rows, columns in zip(choices, table["rows"], table["columns"], strict=True):
            if not pd.isna(rows) and (rows, columns) != shapes[name]:
                actual_shape = " x ".join(map(str, shapes[name]))
                raise ValueError(
                    f"The plan is for another model: its {name} is {rows} x {columns}, not {actual_shape}."
                )


def _suggest_name(name: str, known_names: Iterable[str]) -> str:
    return "".join(f" Is it {close_name}?" for close_name in get_close_matches(name, list(known_names), 1))
