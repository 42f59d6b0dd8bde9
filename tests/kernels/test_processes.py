"""The kernels' effects on the host process: imports, threads and forks."""

import pytest

from tests.helpers import run_python


def test_sweep_skips_heavy_imports_and_keeps_torch_thread_count():
    program = """
        import sys, torch
        torch.set_num_threads(1)
        import workbench as wb
        from workbench_kernels.cpu.compiler import specialize_kernel

        sweep = wb.sweep
        assert specialize_kernel.cache_info().misses == 0, "importing compiled a kernel"
        wb.summarize(sweep(torch.randn(300, 300), schemes=["int4-g32"]))
        heavy = {"IPython", "ipykernel", "ipywidgets", "jupyterlab", "matplotlib", "transformers"}
        print(sorted(heavy & sys.modules.keys()), torch.get_num_threads())
    """
    assert run_python(program) == "[] 1"


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_fake_quantize_matches_across_threads_and_forks(layer):
    program = """
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor
        import numba, numpy as np
        from workbench import fake_quantize

        def work(seed):
            x = np.random.default_rng(seed).standard_normal((600, 512), dtype=np.float32)
            return hash(fake_quantize(x, "int4", group=8 + seed).tobytes())

        with ThreadPoolExecutor(4) as pool:  # first, so that the threads also race to set up
            together = list(pool.map(work, range(64)))
        alone = list(map(work, range(64)))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            forked = pool.map_async(work, range(64)).get(timeout=120)
        print(numba.threading_layer(), together == alone == forked)
    """
    assert run_python(program, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2) == f"{layer} True"


@pytest.mark.parametrize("parent_import", ["pass", "import workbench", "from workbench import quantize"])
def test_forked_pool_does_not_hang_after_parent_used_torch(parent_import):
    program = f"""
        import multiprocessing
        import numpy as np, torch
        {parent_import}

        def compute_results(_):
            import workbench as wb

            x = np.random.default_rng(0).standard_normal((512, 256))
            q, codes = wb.quantize(x, "int4-g32-asym"), (x > 0).astype(np.uint8)
            results = [
                q.dequantize(np.float64),
                wb.linear(x, q),
                wb.calibrate_weight(x, "int4-g32", "gptq", x).dequantize(),
                wb.int_matmul(codes, codes.T),
                wb.bit_matmul(wb.bitpack(x > 0, 1), wb.bitpack(x > 0, 1)),
                wb.sweep(x, schemes=["int4-g32"], progress=False)["mse"],
            ]
            return [np.linalg.norm(np.asarray(result, float)) for result in results]

        torch.set_num_threads(2)
        torch.ones(1 << 20).double().sum()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            forked = pool.map_async(compute_results, [0]).get(timeout=200)[0]
        print(np.allclose(forked, compute_results(0), rtol=1e-3), torch.get_num_threads())
    """
    assert run_python(program, NUMBA_NUM_THREADS=2) == "True 2"
