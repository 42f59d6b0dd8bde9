"""Reference matmuls, and seeded random problems and schedules."""

import numpy as np
import torch

import workbench as wb
from tests.vectors import make_gaussian
from workbench.ops.matmul.programs import use_schedule_selector

BYTE_DTYPE_PAIRS = [(a, b) for a in (np.uint8, np.int8) for b in (np.uint8, np.int8)]


def make_random_bytes(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(dtype)


def compute_reference_matmul(a, b, a_zero_point=0, b_zero_point=0, bias=0):
    return (a.astype(np.int64) - a_zero_point) @ (b.astype(np.int64) - b_zero_point) + bias


def compute_reference_bit_matmul(a, a_bits, w, w_bits, mode):
    a, w = a.astype(np.int64), w.astype(np.int64)
    a = 2 * a - (2**a_bits - 1) if mode == "xnor" else a
    return a @ (w if mode == "and" else 2 * w - (2**w_bits - 1)).T


def assert_linear_matches_reference(x, q, bias=None, activations=None):
    """Assert that each output's error is a few roundings of the sum of its terms' magnitudes."""
    actual, weights = wb.linear(x, q, bias, activations), q.dequantize().double()
    # Inputs are rounded after the weights' rotation, if they have one.
    inputs = (wb.quantize(x, activations, rotate=q.scheme.rotate).dequantize() if activations else x).double()
    float_bias = 0.0 if bias is None else bias.double()
    expected = inputs @ weights.T + float_bias
    assert (actual.shape, actual.dtype) == (expected.shape, x.dtype)
    magnitudes = inputs.abs() @ weights.abs().T + abs(float_bias)
    # A few terms can all be small, while the zero point that is subtracted from their codes is not.
    magnitudes += inputs.abs().sum(-1, keepdim=True) * weights.abs().amax(1) * bool(activations)
    accumulation_error = (
        2**-8 if x.dtype is torch.bfloat16 else 1e-6
    )  # the bfloat16 dot product rounds the weights
    excess = (
        (actual - expected).abs()
        - accumulation_error * magnitudes
        - torch.finfo(x.dtype).eps * expected.abs()
    )
    assert excess.max() <= 1e-7, f"{q.scheme} {q.shape} on {x.dtype} {tuple(x.shape)}, {activations}"


def use_random_schedules(generator, **fixed_settings):
    """Randomize the settings that compile nothing. The register tile, `unroll` and `staged` stay fixed."""

    def select_schedule(problem):
        settings = {
            name: int(2 ** generator.uniform(0, max_exponent))
            for name, max_exponent in {
                "block_words": 8,
                "piece_rows": 6,
                "piece_panels": 3,
                "threads": 2,
            }.items()
        }
        return problem.get_default_schedule()._replace(
            **settings, rows_outer=bool(generator.integers(2)), **fixed_settings
        )

    return use_schedule_selector(select_schedule)


def _check_int_matmul(generator, m, n, k, to_operand, a_dtype):
    b_dtype, seed = BYTE_DTYPE_PAIRS[generator.integers(2)][1], generator.integers(1000)
    a, b = make_random_bytes((m, k), a_dtype, seed), make_random_bytes((k, n), b_dtype, seed + 1)
    terms = {
        "a_zero_point": 3,
        "b_zero_point": make_random_bytes(n, b_dtype),
        "bias": generator.integers(-999, 999, n, np.int32),
    }
    b_operand = to_operand(b) if generator.integers(2) else to_operand(b.T).T
    actual = wb.int_matmul(to_operand(a), b_operand, **terms | {"bias": to_operand(terms["bias"])})
    assert np.array_equal(actual, compute_reference_matmul(a, b, **terms)), (m, n, k)


def _check_bit_matmul(generator, m, n, k, to_operand, mode):
    a_bits, w_bits = generator.integers(1, 4, 2).tolist()
    a, w = (
        generator.integers(0, 2**a_bits, (m, k), np.uint8),
        generator.integers(0, 2**w_bits, (n, k), np.uint8),
    )
    actual = wb.bit_matmul(wb.bitpack(to_operand(a), a_bits), wb.bitpack(to_operand(w), w_bits), mode)
    assert np.array_equal(actual, compute_reference_bit_matmul(a, a_bits, w, w_bits, mode)), (m, n, k)


def _check_linear(generator, m, n, k, to_operand, name, dtype, activations):
    block = [int(generator.choice(block_sizes)) for block_sizes in ([1, 1, 3], [8, 11, 32, 100, -1])]
    q = wb.quantize(make_gaussian(n, k), name, block=block)
    assert_linear_matches_reference(
        to_operand(make_gaussian(m, k, dtype=dtype, seed=1)), q, to_operand(make_gaussian(n)), activations
    )


MATMUL_CASES = {
    "uint8": (_check_int_matmul, np.uint8),
    "int8": (_check_int_matmul, np.int8),
    "and": (_check_bit_matmul, "and"),
    "xnor": (_check_bit_matmul, "xnor"),
    "int4 x f32": (_check_linear, "int4-asym", torch.float32, None),
    "int4 x bf16": (_check_linear, "int4-asym", torch.bfloat16, None),
    "nf4 x bf16": (_check_linear, "nf4", torch.bfloat16, None),
    "e4m3 x bf16": (_check_linear, "e4m3", torch.bfloat16, None),
    "int2 x int8": (_check_linear, "int2", torch.float32, "int8"),
    "q4_1 x int8": (_check_linear, "q4_1", torch.float32, "int8"),
    "e2m1 x int8": (_check_linear, "e2m1", torch.float32, "int8"),
    "int8 x int8": (_check_linear, "int8", torch.float32, "int8"),
}


def check_ragged_shapes(case_name, tile, shape_count=12, to_operand=torch.as_tensor):
    """Check random shapes. `tile` is (rows, panels, unroll, staged); `to_operand` allocates each operand."""
    generator, (check, *options) = np.random.default_rng(0), MATMUL_CASES[case_name]
    fixed_settings = dict(zip(("tile_rows", "tile_panels", "unroll", "staged"), tile, strict=True))
    for _ in range(shape_count):
        m, n, k = (int(2 ** generator.uniform(0, max_exponent)) for max_exponent in (6, 7.5, 11))
        with use_random_schedules(generator, **fixed_settings):
            check(generator, m, n, k, to_operand, *options)


def check_single_rows(to_operand=torch.as_tensor, names=("int4-asym", "int2", "q4_1", "e2m1")):
    """Check shapes that the GEMV kernel accepts (whole runs of 16 or 32), and some that fall back."""
    generator = np.random.default_rng(0)
    for name in names:
        for group_size, k in ((32, 160), (16, 112), (-1, 1021), (128, 576), (64, 100), (29, 145)):
            q = wb.quantize(make_gaussian(int(generator.integers(1, 99)), k), name, group=group_size)
            with use_random_schedules(generator):
                assert_linear_matches_reference(
                    to_operand(make_gaussian(1, k, seed=1)), q, to_operand(make_gaussian(q.shape[0]))
                )
