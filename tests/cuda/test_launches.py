"""Streams, CUDA graphs, and the errors for unavailable devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from tests.cuda.checks import assert_identical
from tests.cuda.simulator.driver import simulate_gpu
from tests.helpers import run_python
from tests.vectors import make_gaussian
from workbench.hardware import machine
from workbench.interop import deepspeed, tilekernels
from workbench.ops import devices
from workbench_kernels import disk_cache

SCHEME_NAMES = "int4-g32-asym", "int8-tensor", "nvfp4", "nf4-2level", "q4_k", "ternary", "int4-g32-had16"


def build_workload():
    """Return an input, and a function that runs every kind of non-synchronizing kernel on it."""
    x, codes = make_gaussian(9, 203).cuda(), torch.ones(203, 20, dtype=torch.int8).cuda()
    weights, packed, planes = wb.quantize(x, "nvfp4"), wb.prepack(codes), wb.bitpack(codes.T, 1)

    def run():
        return [
            *(wb.quantize(x, name).dequantize() for name in SCHEME_NAMES),
            *(wb.fake_quantize(x, name) for name in SCHEME_NAMES),
            *tilekernels.per_token_cast(x, "e4m3", 32, True),
            deepspeed.ds_quantize_fp32(x.clone(), 9, 4),
            wb.linear(x, weights, x[0, :9]),
            wb.int_matmul(x.to(torch.int8), packed, a_zero_point=1, b_zero_point=2),
            wb.bit_matmul(wb.bitpack(x > 0, 1), planes, "xnor"),
        ]

    return x, run


def test_calls_use_current_stream_without_synchronizing(simulator):
    _, run = build_workload()
    run()
    simulator.stream, simulator.launches[:], simulator.tensors.synchronizations[:] = 77, [], []
    run()
    assert set(simulator.launches) == {77}
    assert simulator.tensors.synchronizations == []


def test_graph_capture_skips_synchronizing_validation(simulator):
    x, codes = make_gaussian(4, 32).cuda(), torch.ones(4, 4, dtype=torch.uint8).cuda()
    simulator.capturing, simulator.tensors.synchronizations[:] = True, []
    wb.quantize_per_tensor(x, 0.1, 3)
    wb.dequantize_per_tensor(codes, x[0, 0], 3)
    wb.quantize_per_channel(x, x[0], codes[0].repeat(8), 1)
    wb.bitpack(codes, 1)
    wb.int_matmul(codes[:1], codes, a_zero_point=codes[0, 0], epilogue=wb.ScaleToFloat(x[:1, :1]))
    wb.int_conv2d(codes[None, None], codes[None, None])
    wb.int_matmul(codes, codes, bias=codes[0], epilogue=wb.Requantize(x[0, :4]))
    assert simulator.tensors.synchronizations == []


def test_prepacking_during_graph_capture_raises(simulator):
    x = make_gaussian(4, 32).cuda()
    q, planes = wb.quantize(x, "int4"), wb.bitpack(x > 0, 1)
    simulator.capturing = True
    for call in (lambda: wb.linear(x, q), lambda: wb.bit_matmul(planes, planes)):
        with pytest.raises(ValueError, match="once before capturing"):
            call()


@pytest.mark.parametrize("name", ["int4-g32-asym", "nvfp4", "q4_k", "int8"])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_only_first_linear_call_prepacks_and_synchronizes(simulator, name, activations):
    x, q = make_gaussian(4, 256).cuda(), wb.quantize(make_gaussian(16, 256), name).to("cuda")
    simulator.tensors.synchronizations[:] = []
    wb.linear(x, q, activations=activations)
    q.dequantize()
    wb.linear(x, q, activations=activations)
    assert simulator.tensors.synchronizations == ["synchronize"]


@pytest.mark.usefixtures("real_gpu")
def test_second_stream_reads_finished_prepacked_weights():
    x, q = make_gaussian(4, 256).cuda(), wb.quantize(make_gaussian(64, 256).cuda(), "int4-g32")
    expected = wb.linear(x, wb.quantize(make_gaussian(64, 256).cuda(), "int4-g32"))
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(200_000_000)
        wb.linear(x, q)
    with torch.cuda.stream(streams[1]):
        assert_identical(wb.linear(x, q), expected)


@pytest.mark.usefixtures("real_gpu")
def test_dependent_launches_read_the_previous_result():
    """Each GEMM starts before the one that writes its input has finished."""
    weights = [
        wb.quantize(make_gaussian(2048, 2048, seed=seed).cuda() / 45, "int4-g128") for seed in range(4)
    ]
    for row_count in (1, 16, 200):
        results = []
        for synchronize in (torch.cuda.synchronize, lambda: None):
            x = make_gaussian(row_count, 2048, dtype=torch.bfloat16).cuda()
            torch.cuda._sleep(20_000_000)  # so that all launches are queued before the first one runs
            for q in weights * 8:
                x = wb.linear(x, q)
                synchronize()
            results.append(x)
        assert_identical(*results)


@pytest.mark.usefixtures("real_gpu")
@pytest.mark.parametrize("name", ["int2-g64", "int4-g128", "int8", "nvfp4"])
def test_prepacking_peaks_below_twice_the_stored_size(name):
    x, q = make_gaussian(1, 4096).cuda(), wb.quantize(torch.randn(4096, 4096, device="cuda"), name)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    wb.linear(x, q)
    assert torch.cuda.max_memory_allocated() - before <= 2 * q.nbytes


@pytest.mark.usefixtures("real_gpu")
@pytest.mark.parametrize(("name", "activations"), [("nvfp4", None), ("int8", "int8")])
@torch.no_grad()
def test_captured_graph_follows_load_state_dict(name, activations):
    model, other = (
        wb.quantize_model(torch.nn.Sequential(torch.nn.Linear(256, 64)), name).cuda() for _ in range(2)
    )
    for module in (model, other):
        module[0].quantized_weight.activations = activations
    x = make_gaussian(4, 256).cuda()
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = model(x)
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert_identical(captured, other(x))


@pytest.mark.usefixtures("real_gpu")
def test_graph_replay_reads_updated_input():
    x, run = build_workload()
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    x.mul_(-3)
    graph.replay()
    for actual, expected in zip(captured, run(), strict=True):
        assert_identical(actual, expected)


@pytest.mark.usefixtures("real_gpu")
def test_launch_from_thread_without_context():
    x = make_gaussian(9, 203).cuda()
    with ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(wb.fake_quantize, x, "int4").result(), wb.fake_quantize(x, "int4"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(
    "call",
    [
        lambda: wb.sweep(make_gaussian(4, 32), device="cuda"),
        lambda: wb.benchmark("int4", device="cuda"),
        lambda: wb.tune("int_matmul", (4, 4, 4), device="cuda"),
        lambda: wb.quantize(make_gaussian(4, 32), "int4").to("cuda"),
    ],
)
def test_cuda_device_raises_without_gpu(call):
    with pytest.raises(ValueError, match=r"cannot run on cuda: it (sees no GPU|was built without CUDA)"):
        call()


def test_missing_numba_cuda_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("workbench.ops.cuda.streams.find_spec", lambda name: None)
    with simulate_gpu():
        with pytest.raises(ValueError, match="install the extra 'cuda'"):
            wb.quantize(make_gaussian(4, 32).cuda(), "int4")
        assert "not usable" in machine.describe_machine()["GPU"]


@pytest.mark.parametrize(
    ("device", "architecture", "cause"),
    [
        ("cuda", 75, "8.0 or later"),
        ("cuda:1", 90, "last GPU is cuda:0"),
        ("meta", 90, "not on meta"),
        ("gpu", 90, "not 'gpu'"),
    ],
)
def test_validate_device_rejects_unsupported_devices(device, architecture, cause):
    with simulate_gpu(architecture), pytest.raises(ValueError, match=cause):
        devices.validate_device(device)


def test_cpu_skips_numba_cuda_and_gpu_needs_no_optional_package(monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(disk_cache.get_cache_directory().parent))
    program = """
        import sys
        import numpy

        for name in "safetensors tqdm platformdirs pyarrow xxhash matplotlib ml_dtypes jinja2".split():
            sys.modules[name] = None
        import torch
        import workbench as wb

        def run_operations(x):
            wb.sweep(x, schemes=["int4-g32"], progress=False)
            return wb.linear(x, wb.quantize(x, "int4-g32")).sum().item()

        expected = run_operations(torch.ones(3, 203))
        assert "numba.cuda" not in sys.modules

        import tests.benchmarks.gpu, tests.cuda.mirror
        from tests.cuda.simulator.driver import simulate_gpu
        from workbench_kernels.cuda import compiler

        vars(numpy).pop("row_stack", None)  # as in NumPy 2.5
        compiler.disk_cache.read_entry = lambda name: None
        with simulate_gpu():
            print(run_operations(torch.ones(3, 203).cuda()) == expected)
    """
    assert run_python(program) == "True"
