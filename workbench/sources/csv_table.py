"""Read the cells of a plan or a table of results from a CSV file."""

import csv
from pathlib import Path

import pandas as pd

from workbench.storage.csv_escaping import unescape_cell


def read_table_cells(path: Path) -> pd.DataFrame:
    """Read the text of each cell below the header, indexed by line number."""
    try:
        # With sep=None, pandas takes the delimiter from the first line, which holds only column names.
        cells = pd.read_csv(
            path.absolute(),
            sep=None,
            engine="python",
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            encoding="utf-8-sig",
        ).fillna("")
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text; save it as "CSV UTF-8".') from None
    except (ValueError, csv.Error) as error:
        raise ValueError(
            f"{path} is not a table with its header on line 1 ({error}); "
            "remove anything above the header, and quote the cells that contain the delimiter."
        ) from None
    header = pd.Index([unescape_cell(name.strip()).lower().replace(" ", "_") for name in cells.iloc[0]])
    if "scheme" not in header:
        raise ValueError(f"{path} has no header with a 'scheme' column on line 1; remove any lines above it.")
    cells = cells.set_axis(header, axis="columns").set_axis(cells.index + 1).iloc[1:].loc[:, header != ""]
    if len(repeated_names := cells.columns[cells.columns.duplicated()]):
        raise ValueError(f"{path} has two columns named {repeated_names[0]!r}; remove or rename one.")
    return cells[(cells.map(str.strip) != "").any(axis="columns")]
