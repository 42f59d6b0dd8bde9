import numpy as np
import pandas as pd
import pytest

from tests.helpers import random_normal
from workbench.sources import load

MATRIX = random_normal(70, 5)
FRAME = pd.DataFrame(MATRIX)
VALUES_ONLY = {"header": False, "index": False}
WRITERS = {
    "savetxt.csv": lambda path: np.savetxt(path, MATRIX, delimiter=","),
    "comments.csv": lambda path: np.savetxt(path, MATRIX, "%18.9e", ",", header="layer 1, 2", footer="end"),
    "pandas.tsv": lambda path: FRAME.to_csv(path, sep="\t", **VALUES_ONLY),
    "excel.CSV": lambda path: FRAME.to_csv(
        path, encoding="utf-8-sig", lineterminator="\r\n\r\n", **VALUES_ONLY
    ),
    "european.csv": lambda path: FRAME.to_csv(path, sep=";", decimal=",", **VALUES_ONLY),
    "quoted.csv": lambda path: FRAME.astype(str).to_csv(path, quoting=1, **VALUES_ONLY),
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_csv_matrix_round_trips(file_name, tmp_path):
    path = tmp_path / file_name
    WRITERS[file_name](path)
    np.testing.assert_array_equal(load(path)[path.stem], MATRIX)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("0,1,2\n", [[0, 1, 2]]),
        ("0.0,1.0,2.0\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("0,0,0\n0.5,1.5,2.5\n", [[0, 0, 0], [0.5, 1.5, 2.5]]),
        ("1,-2e1\nnan,inf", [[1, -20], [np.nan, np.inf]]),
        ("1.5\n2.5\n", [[1.5], [2.5]]),
    ],
)
def test_csv_keeps_every_row_and_column(text, expected, tmp_path):
    (tmp_path / "w.csv").write_text(text, encoding="utf-8")
    np.testing.assert_array_equal(load(tmp_path / "w.csv")["w"], expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (2, 2), (5, 3)])
@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("options", [{}, {"index": False}, {"header": False}, {"decimal": ",", "sep": ";"}])
def test_csv_rejects_pandas_header_and_index(shape, dtype, options, tmp_path):
    if shape[0] == 1 and options == {"header": False}:
        shape = (2, shape[1])  # a single index value cannot be told from data
    pd.DataFrame((random_normal(*shape) * 100).astype(dtype)).to_csv(tmp_path / "w.csv", **options)
    with pytest.raises(ValueError, match=r"w\.csv.*pandas\.read_csv"):
        load(tmp_path / "w.csv")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"0,1,2\n3,4,5\n", "line 1, is ambiguous.*column numbers"),
        (b"2023,2024,2025\n0.5,4.5,1\n", "line 1, is ambiguous"),
        (b"2024\n1.5\n2.5\n", "line 1, is ambiguous.*title"),
        (b"2024\n1.5,2\n2.5,3\n", "line 2.*number of columns"),
        (b"id,a,b\n17,0.5,1.5\n", "line 1.*'id'"),
        (b"17,0.5,1.5\n42,2.5,3.5\n", "first column could be"),
        (b"NA,1.5\nNA,2.5\n", "line 1.*'NA'"),
        (b"0,5\n-1,25\n1.000,5\n2,5E-03\n", "'0,5' could be two values or one"),
        (b"1,234;2,345\n", "line 1.*'1,234'"),
        (b"1,5;2.5\n", "line 1.*'1,5'"),
        (b'12,"1,234"\n', "line 1.*'1,234'"),
        (b"1 2\n3 4\n", "line 1.*separated by ','"),
        (b"# comment\n\n1,2\n3\n4,5\n", "line 4.*number of columns"),
        (b"1,2,3\n,,\n4,5,6\n", "line 2.*empty cells"),
        (b"1,2\n#N/A,4\n", "line 2.*#N/A"),
        (b"# comment\n", "no numbers"),
        (b"tensor,scheme,mse\nw,nf4,1\n", "read_table"),
        ("1,2".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_csv_rejects_ambiguous_layout(content, cause, tmp_path):
    (tmp_path / "w.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"w.csv.*{cause}"):
        load(tmp_path / "w.csv")
