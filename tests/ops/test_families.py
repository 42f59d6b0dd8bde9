import pytest
import torch

import workbench as wb
from workbench.schemes import PRESETS


@pytest.mark.parametrize("name", [*PRESETS, "int3-g32-asym", "lloyd3", "nf4-2level", "nvfp4-1level"])
def test_family_capabilities_match_the_stored_parts(name):
    q = wb.quantize(torch.linspace(-1, 2, 1024).view(4, 256), name)
    family = q.format_family
    assert family.rounds_elementwise
    assert family.has_static_levels == ("levels" not in q.parts)
    assert family.has_tensor_scale == ("tensor_scale" in q.parts)
    assert family.has_nested_scales == ("scales.codes" in q.parts)
    assert family.has_independent_blocks == (q.parts.keys() <= {"codes", "scales", "zero_points", "offsets"})
    scales = q.get_encoded_arrays().scales
    assert (scales.shape, scales.dtype) == (q.blocks.counts, family.unpacked_scale_dtype)
