"""Arguments that a kernel cannot read through their address."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.helpers import run_python


def test_unusual_tensors_are_converted_or_rejected(tmp_path):
    program = f"""
        import sys
        from contextlib import redirect_stdout
        from tests.ops.unusual_tensors import find_failures

        with redirect_stdout(sys.stderr):
            failures = list(find_failures({str(tmp_path)!r}))
        print(*failures, sep="\\n")
    """
    assert run_python(program) == ""


def test_masked_array_error_counts_the_masked_values():
    with pytest.raises(ValueError, match="has 1 masked values"):
        wb.fake_quantize(np.ma.array([1.0, 2.0, 1e9], mask=[0, 0, 1]), "int8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: part.untyped_storage().resize_(0), "freed"),
        (lambda part: part.resize_(1), "contiguous codes"),
    ],
)
def test_part_resized_after_construction_is_rejected(change, message):
    q = wb.quantize(torch.ones(64, 64), "int4")
    change(q.parts["codes"])
    for call in (q.dequantize, lambda: wb.linear(torch.ones(1, 64), q)):
        with pytest.raises(ValueError, match=message):
            call()
