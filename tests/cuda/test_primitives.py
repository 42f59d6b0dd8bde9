"""Each instruction of ptx.py: the simulator against NumPy, and a real GPU against the simulator."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch

from tests.cuda.simulator.driver import simulate_gpu
from workbench.ops.cuda.streams import get_current_stream
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import Kernel
from workbench_kernels.cuda.launcher import launch
from workbench_kernels.lanes.argument_structs import Address, pack_structs
from workbench_kernels.lanes.values import F32, I32, I64, call_intrinsic, maximum

THREADS, WORDS = 256, 12


@pytest.fixture(autouse=True)
def _isolate_kernel_cache(tmp_path, monkeypatch):
    """Use a temporary kernel cache, since the cache key does not cover this file."""
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path))


class Arrays(NamedTuple):
    inputs: Address
    results: Address


def probe_kernel(context, name):
    """Trace a kernel in which each thread applies the primitive to its input words."""
    arrays = context.arguments.read(Arrays)
    pointer = arrays.inputs.view(I32) + ptx.get_thread_index() * WORDS
    results = PRIMITIVES[name].apply(pointer.read(4 * WORDS), context.shared, pointer)
    (arrays.results.view(I32) + ptx.get_thread_index() * 4).write((results * 4)[:4])


def run_primitive(name):
    inputs = torch.from_numpy(PRIMITIVES[name].inputs().view(np.int32)).cuda()
    results = inputs.new_empty((THREADS, 4))
    launch(
        get_current_stream(inputs),
        Kernel(probe_kernel, (name,)),
        1,
        THREADS,
        pack_structs(Arrays(inputs.data_ptr(), results.data_ptr())),
    )
    return results.cpu().numpy().view(np.uint32)


@cache
def make_random_words():
    return np.random.default_rng(0).integers(0, 2**32, (THREADS, WORDS), np.uint32)


@cache
def make_float_words():
    """Return floats of many magnitudes, with rounding ties and all pairs of special values."""
    generator = np.random.default_rng(0)
    x = np.ldexp(
        generator.integers(-4096, 4096, (THREADS, WORDS)), generator.integers(-30, 8, (THREADS, WORDS))
    )
    x[:64, :2] = np.stack(
        np.meshgrid(*[[0.0, -0.0, np.inf, -np.inf, np.nan, 3.4e38, 1e-40, 464]] * 2), -1
    ).reshape(-1, 2)
    return x.astype(np.float32).view(np.uint32)


@cache
def make_exact_pairs():
    """Return pairs of small integer bfloat16, whose sums are exact in any order, then four float32."""
    integers = torch.from_numpy(np.random.default_rng(0).integers(-99, 99, (THREADS, 2 * WORDS)))
    words = integers.bfloat16().view(torch.int32)
    words[:, 6:] = integers[:, :6].float().view(torch.int32)
    return words.numpy().view(np.uint32)


def as_floats(words, dtype=torch.float32):
    return torch.from_numpy(words.copy().view(np.uint8)).view(dtype).double()


def round_to_words(values, dtype, saturates=False):
    max_value = torch.finfo(dtype).max if saturates else np.inf
    return values.clamp(-max_value, max_value).float().to(dtype).contiguous().view(torch.int32).numpy()


class Primitive(NamedTuple):
    apply: object  # (a thread's words, the shared memory, the words' pointer) -> its results
    expected: object  # all threads' words -> their results
    inputs: object = make_random_words
    result_type: object = None  # the dtype of float results, whose NaN payloads are ignored


def build_float_primitive(apply, expected, result_type=torch.float32):
    return Primitive(
        lambda w, *_: apply(*(word.view(F32) for word in w)),
        lambda w: expected(as_floats(w)),
        make_float_words,
        result_type,
    )


def build_word_primitive(apply, expected, *options):
    return Primitive(lambda w, *_: apply(*w), expected, *options)


def copy_and_load_matrices(words, shared, pointer):
    staged = shared.allocate(I32, THREADS * 8)
    for half in range(2):
        ptx.copy_async(
            (staged + (ptx.get_thread_index() + half * THREADS) * 4).address,
            pointer.address,
            words[0] < -half * 2**30,
        )
        ptx.commit_copy_group()
    ptx.wait_for_copies(1)
    ptx.synchronize_threads()
    fragments = ptx.load_matrices((staged + (ptx.get_thread_index() ^ 37) * 4).address)
    ptx.wait_for_copies(0)
    return fragments


def compute_expected_matrices(words):
    rows = np.where(words[:, :1].view(np.int32) < 0, words[:, :4], 0)[np.arange(THREADS) ^ 37]
    return rows.reshape(-1, 4, 32).transpose(0, 2, 1).reshape(THREADS, 4)


def apply_atomic_max(words, shared, pointer):
    slot = shared.allocate(I64, THREADS) + ptx.get_thread_index()
    slot[0] = 0
    ptx.synchronize_threads()
    slot.atomic_max(-(ptx.get_thread_index() % 32), pointer.view(I64)[0])
    ptx.synchronize_threads()
    return (slot + -(ptx.get_thread_index() % 32)).read(8)


def build_mma_primitive(a_type, b_type):
    def apply(w, *_):
        return ptx.issue_mma(
            a_type, b_type, w[:4], w[4:6], [word.view(F32 if a_type == "bf16" else I32) for word in w[6:10]]
        )

    def unpack_elements(words, operand_type):
        if operand_type == "bf16":
            return as_floats(words, torch.bfloat16).numpy()
        raw = words.copy().view(np.int8 if operand_type == "s8" else np.uint8)
        return (np.unpackbits(raw, 1) if operand_type == "b1" else raw).astype(np.int64)

    def compute_expected(w):
        # The axes: warp, lane // 4, lane % 4, the half of K, (for a) the half of the rows, and the element.
        a = unpack_elements(w[:, :4], a_type).reshape(8, 8, 4, 2, 2, -1)
        b = unpack_elements(w[:, 4:6], b_type).reshape(8, 8, 4, 2, -1)
        product = (
            np.einsum("wgtkhe,wntke->wgnh", a, b).reshape(8, 8, 4, 2, 2).swapaxes(3, 4).reshape(THREADS, 4)
        )
        return (
            (w[:, 6:10].view(np.float32) + product).astype(np.float32)
            if a_type == "bf16"
            else w[:, 6:10] + product.astype(np.uint32)
        )

    return Primitive(apply, compute_expected, make_exact_pairs if a_type == "bf16" else make_random_words)


def compute_maximum(x, keeps_nan):
    result = (torch.maximum if keeps_nan else torch.fmax)(x[:, :1], x[:, 1:2])
    return result.where((x[:, :2] != 0).any(1, keepdim=True), x[:, :1] + x[:, 1:2])  # +0 is the larger zero


E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
BF16 = torch.bfloat16
F16 = torch.float16
FLOAT = torch.float32
PRIMITIVES = {
    "shuffle": build_word_primitive(
        lambda a, *_: [ptx.shuffle_xor(a, 13)], lambda w: w[np.arange(THREADS) ^ 13, :1]
    ),
    "warp sum": build_word_primitive(
        lambda a, *_: [ptx.reduce_warp("add", a)],
        lambda w: w[:, 0].reshape(-1, 32).sum(1, np.uint32).repeat(32)[:, None],
    ),
    "warp maximum": build_word_primitive(
        lambda a, *_: [ptx.reduce_warp("max", a)],
        lambda w: w[:, 0].reshape(-1, 32).max(1).repeat(32)[:, None],
    ),
    "atomic maximum": Primitive(
        apply_atomic_max, lambda w: w.view(np.uint64)[:, 0].reshape(-1, 32).max(1).repeat(32)[:, None]
    ),
    "copy and ldmatrix": Primitive(copy_and_load_matrices, compute_expected_matrices),
    "multiply high": build_word_primitive(
        lambda a, b, *_: [ptx.multiply_high(a, b)],
        lambda w: (w[:, :1].astype(np.uint64) * w[:, 1:2] >> 32).astype(np.uint32),
    ),
    "rotate": build_word_primitive(
        lambda a, b, *_: [ptx.rotate_left(a, b)],
        lambda w: w[:, :1] << w[:, 1:2] % 32 | w[:, :1] >> -w[:, 1:2] % 32,
    ),
    "truncate to bf16x2": build_word_primitive(
        lambda a, b, *_: [ptx.truncate_to_bf16x2(a, b)], lambda w: w[:, :1] >> 16 | w[:, 1:2] >> 16 << 16
    ),
    "maximum": build_float_primitive(
        lambda a, b, *_: [maximum(a, b)], lambda x: round_to_words(compute_maximum(x, False), FLOAT)
    ),
    "maximum or NaN": build_float_primitive(
        lambda a, b, *_: [ptx.maximum_or_nan(a, b)], lambda x: round_to_words(compute_maximum(x, True), FLOAT)
    ),
    "minimum or NaN": build_float_primitive(
        lambda a, b, *_: [ptx.minimum_or_nan(a, b)],
        lambda x: round_to_words(-compute_maximum(-x, True), FLOAT),
    ),
    "unfused multiply-add": build_float_primitive(
        lambda a, b, c, *_: [a / c * b + c],
        lambda x: round_to_words((y := x.float())[:, :1] / y[:, 2:3] * y[:, 1:2] + y[:, 2:3], FLOAT),
    ),
    "fma": build_float_primitive(
        lambda a, b, c, *_: [call_intrinsic("fma", a, b, c)],
        lambda x: round_to_words(x[:, :1] * x[:, 1:2] + x[:, 2:3], FLOAT),
    ),
    "fma bf16x2": build_word_primitive(
        lambda a, b, c, *_: [
            ptx.fma_bf16x2(
                a & 0x007F007F | -(1 << 31), b & 0x01FF01FF | 0x7E007E00, c & 0x007F007F | 0x3F803F80
            )
        ],
        lambda w: round_to_words(
            torch.addcmul(
                *(
                    as_floats(word[:, None], BF16)
                    for word in (
                        w[:, 2] & 0x007F007F | 0x3F803F80,
                        w[:, 0] & 0x007F007F | 1 << 31,
                        w[:, 1] & 0x01FF01FF | 0x7E007E00,
                    )
                )
            ),
            BF16,
        ),
    ),
    **{
        f"to {name}{' saturating' * saturates}": build_float_primitive(
            lambda a, b, *_, options=(name, saturates): [ptx.to_pair(options[0], a, b, options[1])],
            lambda x, options=(dtype, saturates): round_to_words(x[:, :2], *options),
            dtype,
        )
        for name, dtype in {"bf16": BF16, "f16": F16}.items()
        for saturates in (False, True)
    },
    "from f16": build_word_primitive(
        lambda a, *_: ptx.from_pair("f16", a),
        lambda w: round_to_words(as_floats(w[:, :1], F16), FLOAT),
        make_random_words,
        FLOAT,
    ),
    **{
        f"to {name}": build_float_primitive(
            lambda *x, name=name: [ptx.to_fp8(name, x[:4])],
            lambda x, dtype=dtype: round_to_words(x[:, :4], dtype, True),
            dtype,
        )
        for name, dtype in {"e4m3": E4M3, "e5m2": E5M2}.items()
    },
    **{
        f"from {name}": build_word_primitive(
            lambda a, *_, name=name: ptx.from_fp8(name, a),
            lambda w, dtype=dtype: round_to_words(as_floats(w[:, :1], dtype), FLOAT),
            make_random_words,
            FLOAT,
        )
        for name, dtype in {"e4m3": E4M3, "e5m2": E5M2}.items()
    },
    **{
        f"mma {a} {b}": build_mma_primitive(a, b)
        for a, b in [("s8", "s8"), ("s8", "u8"), ("u8", "s8"), ("u8", "u8"), ("b1", "b1"), ("bf16", "bf16")]
    },
}


def assert_same(actual, expected, result_type):
    if result_type is not None:
        actual, expected = (
            as_floats(word, result_type).nan_to_num(12345, np.inf, -np.inf).view(torch.int64)
            for word in (actual, expected)
        )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_simulated_instruction_matches_numpy(name):
    _, expected, inputs, result_type = PRIMITIVES[name]
    with simulate_gpu():
        actual = run_primitive(name)
    words = np.ascontiguousarray(expected(inputs())).view(np.uint32)
    assert_same(actual[:, : words.shape[1]], words, result_type)


@pytest.mark.usefixtures("real_gpu")
@pytest.mark.parametrize("name", PRIMITIVES)
def test_real_instruction_matches_simulator(name):
    if name.endswith(("e4m3", "e5m2")) and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    with simulate_gpu():
        simulated = run_primitive(name)
    assert_same(run_primitive(name), simulated, PRIMITIVES[name].result_type)
