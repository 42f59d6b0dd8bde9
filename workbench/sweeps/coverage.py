"""Coverage of an error table: which schemes were measured on which tensors."""

import numpy as np
import pandas as pd

# Relative tolerance: above a GPU's different summation order, and below the change from fine-tuning.
SAME_VALUE_TOLERANCE = 1e-5
EXCLUDED_KEY = "excluded_tensors"


def identify_tensors(errors: pd.DataFrame) -> "pd.Series[int]":
    """Return each row's tensor ID. Equal names get different IDs if shape or signal power differs."""
    rows = errors.filter(["tensor", "rows", "columns", "values", "signal_power"]).reset_index(drop=True)
    rows.attrs = {}  # pandas copies them at every step
    keys = [name for name in rows.columns if name != "signal_power"]
    ids = rows.groupby(keys, sort=False, dropna=False, observed=True).ngroup().to_numpy()
    if "signal_power" in rows:
        power = rows["signal_power"].to_numpy(dtype=float, na_value=np.nan)
        order = np.lexsort((power, ids))
        is_same = np.diff(ids[order]) == 0
        is_same &= np.isclose(power[order][1:], power[order][:-1], SAME_VALUE_TOLERANCE, 0, equal_nan=True)
        ids = np.zeros(len(rows), int)
        ids[order[1:]] = np.cumsum(~is_same)
    return pd.Series(ids, index=errors.index)


def partition_by_schemes(errors: pd.DataFrame) -> "pd.Series[int]":
    """Return each row's partition ID, shared by the tensors that have the same set of schemes."""
    tensor_ids = identify_tensors(errors)
    scheme_ids = pd.Series(pd.factorize(errors["scheme"])[0])
    scheme_sets = scheme_ids.groupby(tensor_ids.to_numpy()).agg(frozenset)
    return pd.Series(pd.factorize(scheme_sets)[0][tensor_ids], index=errors.index)


def select_shared_tensors(errors: pd.DataFrame) -> pd.DataFrame:
    """Select the rows of the tensors that have every scheme. `attrs["excluded_tensors"]` lists the others.

    Raises:
        ValueError: no tensor has every scheme.
    """
    tensor_ids, scheme_ids = identify_tensors(errors).to_numpy(), pd.factorize(errors["scheme"])[0]
    scheme_counts = pd.Series(scheme_ids).groupby(tensor_ids).transform("nunique").to_numpy()
    is_shared = scheme_counts == errors["scheme"].nunique(dropna=False)
    if is_shared.all():
        return errors
    if not is_shared.any():
        measured_schemes = errors["scheme"][tensor_ids == tensor_ids[0]]
        missing_schemes = errors["scheme"][~errors["scheme"].isin(measured_schemes).to_numpy()]
        raise ValueError(
            "Schemes can be compared only on the same tensors, and no tensor of this table has them all: "
            f"{errors['tensor'].iloc[0]!r} has {measured_schemes.iloc[0]} but not {missing_schemes.iloc[0]}. "
            "Pass each sweep separately, or sweep all the schemes on the same tensors."
        )
    shared_rows: pd.DataFrame = errors[is_shared]
    shared_rows.attrs[EXCLUDED_KEY] = list(map(str, errors["tensor"][~is_shared].unique()))
    return shared_rows


def match_tensor_totals(summary: pd.DataFrame, reference: "pd.Series[float]") -> "pd.Series[bool]":
    """Return a mask of the summary rows with the element count and signal power of the row `reference`."""
    totals = summary.filter(["values", "signal_power"])
    expected = reference[totals.columns].to_numpy(dtype=float)
    is_close = np.isclose(totals.to_numpy(dtype=float), expected, SAME_VALUE_TOLERANCE, 0)
    return pd.Series(is_close.all(axis=1), index=summary.index)


def select_comparable(summary: pd.DataFrame) -> pd.DataFrame:
    """Select the summary rows that cover the same tensors as the Pareto front; the others had failures."""
    front = summary[summary["pareto"]]
    return front if front.empty else summary[match_tensor_totals(summary, front.iloc[0])]
