"""Fault injection: the simulator must detect each class of kernel bug."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.cuda.simulator.driver import simulate_gpu
from tests.cuda.simulator.memory import KernelFault
from tests.ops.matmul.checks import compute_reference_matmul, make_random_bytes
from tests.vectors import make_gaussian
from workbench.ops.cuda import launches
from workbench.ops.matmul.programs import use_schedule_selector
from workbench_kernels.cuda import compiler, launcher
from workbench_kernels.cuda.gemm import warp_specialized
from workbench_kernels.cuda.gemm.schedules import Schedule
from workbench_kernels.cuda.tile_quantizer import CastInput


def run_gemm(schedule=None):
    a, b = make_random_bytes((9, 640), np.uint8), make_random_bytes((640, 32), np.int8, 1)
    with use_schedule_selector(lambda problem: schedule or Schedule(16, 8, 2, 2, 1, 3)):
        actual = wb.int_matmul(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda())
    assert np.array_equal(actual.cpu(), compute_reference_matmul(a, b)), "a wrong result"


def run_wgmma_gemm():
    run_gemm(Schedule(16, 16, 4, 1, 1, 2, wgmma=True))


def run_cast():
    x = make_gaussian(16, 256)
    assert torch.equal(wb.fake_quantize(x.cuda(), "int4-g32").cpu(), wb.fake_quantize(x, "int4-g32")), (
        "a wrong result"
    )


def run_mutated(call, old, new, occurrence):
    """Run `call` with one `occurrence` of `old` in the kernel's PTX replaced by `new`."""

    def link_mutated(program):
        parts = compiler.link_ptx(program).split(old)
        return (old.join(parts[: occurrence + 1]) + new + old.join(parts[occurrence + 1 :])).encode()

    with simulate_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "link_cubin", link_mutated)
        call()


@pytest.mark.parametrize(
    ("call", "barrier"), [(call, barrier) for call in (run_gemm, run_cast) for barrier in range(3)]
)
def test_missing_barrier_is_detected(call, barrier):
    run_mutated(call, "bar.sync 0;", "bar.sync 0;", barrier)
    with pytest.raises(KernelFault, match=r"race|nothing wrote"):
        run_mutated(call, "bar.sync 0;", "", barrier)


@pytest.mark.parametrize(
    ("call", "old", "new", "cause"),
    [
        (run_gemm, "wait_group 1", "wait_group 2", "not been waited for"),
        (run_gemm, ".s8.u8.", ".u8.u8.", "a wrong result"),
        (run_gemm, "griddepcontrol.wait;", "", "before it waits for the previous kernel"),
        (run_wgmma_gemm, "wgmma.wait_group.sync.aligned 0;", "", "wgmma may still read it"),
        (run_wgmma_gemm, "mbarrier.arrive.shared.b64", "fence", "deadlock"),
        (run_cast, "mul.rn.f32", "mul.f32", "no rounding mode"),
        (run_cast, "ld.global.v4.u32 {", "ret; ld.global.v4.u32 {", "a wrong result"),
        (run_cast, "shfl.sync", "setp.eq.u32 %first, %tid.x, 0; @%first ret; shfl.sync", "deadlock"),
    ],
)
def test_mutated_instruction_is_detected(call, old, new, cause):
    with pytest.raises(AssertionError, match=cause):
        run_mutated(call, old, new, 0)


@pytest.mark.usefixtures("verifies_wgmma")
@pytest.mark.parametrize(
    ("injected_type", "mainloop"), [("s8.u8", "warp_specialized_gemm"), ("u8.u8", "gemv")]
)
def test_wgmma_is_used_only_if_it_agrees_on_first_use(injected_type, mainloop, monkeypatch):
    outcomes = {}
    monkeypatch.setattr(
        launches, "disk_cache", SimpleNamespace(read_entry=outcomes.get, write_entry=outcomes.__setitem__)
    )
    monkeypatch.setattr(
        compiler,
        "link_ptx",
        lambda program, real=compiler.link_ptx: real(program).replace(
            "m64n16k32.s32.s8.u8", f"m64n16k32.s32.{injected_type}"
        ),
    )
    with simulate_gpu(), warnings.catch_warnings(record=True, action="always") as caught:
        run_wgmma_gemm()
        with launcher.record_launches() as launched:
            run_wgmma_gemm()
    assert [kernel.body.__name__ for kernel, _ in launched] == [mainloop]
    assert len(outcomes) == 1
    assert sum("disagreed" in str(warning.message) for warning in caught) == (mainloop == "gemv")


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("wait_until_full", "nothing wrote|not been waited for"),
        ("wait_until_empty", "race|too many|deadlock"),
    ],
)
def test_missing_mbarrier_wait_is_detected(method, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_kernel", compiler.compile_kernel.__wrapped__)
    monkeypatch.setattr(warp_specialized._Ring, method, lambda ring: None)
    with simulate_gpu(), pytest.raises(KernelFault, match=cause):
        run_wgmma_gemm()


@pytest.mark.parametrize(
    ("offset", "cause"), [(16, "outside every array"), (4, "misaligned"), (None, "outside every array")]
)
def test_invalid_address_is_detected(offset, cause, monkeypatch):
    with simulate_gpu():
        x = make_gaussian(16, 256).cuda()
        address = make_gaussian(1).data_ptr() if offset is None else x.data_ptr() + offset
        # An address of 0 passes the alignment check.
        monkeypatch.setattr("workbench.ops.cuda.casts.get_read_address", lambda array: 0)
        monkeypatch.setattr("workbench.ops.cuda.casts.CudaCastLauncher.source", CastInput(address))
        with pytest.raises(KernelFault, match=cause):
            wb.fake_quantize(x, "int4-g32")


def test_simulated_tensors_reject_host_access_and_mixed_devices():
    with simulate_gpu():
        x = torch.ones(3, device="cuda")
        with pytest.raises(TypeError, match="numpy"):
            (x + 1)[1:].numpy()
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3)
        assert x.cpu().numpy().tolist() == [1, 1, 1]
