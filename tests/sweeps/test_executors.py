"""Every executor produces the same table as a serial sweep."""

import json
import multiprocessing
import os
import pickle
import signal
import socket
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

import workbench as wb
from tests.helpers import random_normal
from workbench.cli import main
from workbench.jobs import executors
from workbench.sweeps import Sweep

SCHEMES = ["int4-g32", "int8-row", "int3-g64"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory, weight_map = tmp_path_factory.mktemp("checkpoint"), {}
    for shard in range(4):
        tensors = {
            f"layers.{index}.weight": random_normal(200, 384, seed=index)
            for index in range(10 * shard, 10 * shard + 10)
        }
        save_file(tensors, directory / f"part{shard}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"part{shard}.safetensors")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def assert_matches_serial_sweep(table, source, **options):
    serial = wb.sweep(source, schemes=SCHEMES, progress=False, **options)
    pd.testing.assert_frame_equal(table, serial, check_exact=True)
    assert table.attrs == serial.attrs


class InlineExecutor(Executor):
    """Runs each task on submission, through `run_task`."""

    def __init__(self, run_task=lambda task: task()):
        self.run_task, self.tasks = run_task, []

    def submit(self, task):
        self.tasks.append(task)
        future = Future()
        try:
            future.set_result(self.run_task(task))
        except Exception as error:
            future.set_exception(error)
        return future


def test_thread_pool_resumes_from_store(checkpoint, tmp_path):
    thread_count = torch.get_num_threads()
    wb.sweep(dict(list(wb.load(checkpoint).items())[:7]), schemes=SCHEMES[:2], store=tmp_path, progress=False)
    with ThreadPoolExecutor(3) as pool:
        for expected_reused_rows, source in ((14, checkpoint), (120, dict(wb.load(checkpoint)))):
            sweep = Sweep(source, schemes=SCHEMES, executor=pool, store=tmp_path)
            assert_matches_serial_sweep(sweep.finish(progress=False), source)
            assert sweep.reused_rows == expected_reused_rows
    assert torch.get_num_threads() == thread_count


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_process_pool_accepts_in_memory_tensors(start):
    matrix = torch.from_numpy(random_normal(600, 512))
    tensors = {
        "view": matrix.T[3:],
        "wide": matrix.double(),
        "numpy": random_normal(9, 70),
        "trained": matrix.requires_grad_(),
    }
    (matrix @ matrix.T).sum()  # starts torch's pool, which a forked child must not wait for
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        table = wb.sweep(tensors, schemes=SCHEMES, executor=pool, progress=False)
    assert_matches_serial_sweep(table, tensors)
    assert not matrix.is_shared()


def test_only_tensors_of_missing_files_are_sent_to_workers(checkpoint):
    def run_without_one_shard(task):
        (checkpoint / "part1.safetensors").rename(checkpoint / "hidden")
        try:
            return task()
        finally:
            (checkpoint / "hidden").rename(checkpoint / "part1.safetensors")

    executor = InlineExecutor(run_without_one_shard)
    assert_matches_serial_sweep(
        wb.sweep(checkpoint, schemes=SCHEMES, executor=executor, progress=False), checkpoint
    )
    sent = [task.job.name for task in executor.tasks if task.job.entry.in_memory]
    assert sent == [f"layers.{index}.weight" for index in range(10, 20)]


def test_tensors_are_sent_after_worker_permission_error(checkpoint):
    def run_without_permission(task):
        if not task.job.entry.in_memory:
            raise PermissionError
        return task()

    table = wb.sweep(
        checkpoint, schemes=SCHEMES, executor=InlineExecutor(run_without_permission), progress=False
    )
    assert_matches_serial_sweep(table, checkpoint)


def test_stopping_cancels_pending_tasks_and_keeps_completed_rows(checkpoint):
    class ManualExecutor(Executor):
        def submit(self, task):
            futures.append((Future(), task))
            if len(futures) == 40:
                for future, queued_task in futures[:3]:
                    future.set_result(queued_task())
            return futures[-1][0]

    futures = []
    sweep = Sweep(checkpoint, schemes=SCHEMES, executor=ManualExecutor())
    for _ in sweep:
        break
    assert sweep.finished_rows == 9
    assert all(future.cancelled() for future, _ in futures[3:])


def test_worker_version_mismatch_and_invalid_executor_are_rejected(checkpoint, monkeypatch):
    def run_on_other_version(task):
        sent = pickle.dumps(task)
        monkeypatch.setattr("workbench.jobs.task.compute_code_hash", lambda module_name: "another")
        return pickle.loads(sent)()

    with pytest.raises(ValueError, match="another version"):
        wb.sweep(checkpoint, schemes=SCHEMES, executor=InlineExecutor(run_on_other_version))
    with pytest.raises(ValueError, match="Executor"):
        wb.sweep(checkpoint, schemes=SCHEMES, executor=4)


def test_scheduler_option_without_dask_names_the_extra(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["sweep", "--scheduler", "unused", "--out", str(tmp_path / "report.html")]) == 1
    assert ".[dask]" in capsys.readouterr().err


def test_unreachable_scheduler_error_names_address():
    pytest.importorskip("distributed")
    with socket.socket() as reserved:  # bound by this test, and not listening
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"No Dask scheduler answers at {address}"):
            executors.connect_dask_executor(address, timeout_s=0.2).__enter__()


def test_dask_sweep_survives_killed_worker(checkpoint, tmp_path, capsys):
    distributed = pytest.importorskip("distributed")
    wb.sweep(random_normal(200, 384), schemes=SCHEMES, progress=False)  # so that the workers compile nothing
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=50,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        address, worker_pid = next(iter(client.run(os.getpid).items()))
        # Suspend the worker first, so that it has unfinished tasks when it is killed.
        os.kill(worker_pid, signal.SIGSTOP)
        sweep = Sweep(checkpoint, schemes=SCHEMES, executor=client, store=tmp_path / "store")
        for fraction_done in sweep:
            if worker_pid and fraction_done >= 0.25:
                assert client.processing()[address]
                worker_pid = os.kill(worker_pid, signal.SIGKILL)
        assert address not in client.nthreads()
        assert_matches_serial_sweep(sweep.table(), checkpoint)

        options = f"--schemes {' '.join(SCHEMES)} int5-g32 --no-benchmark --out {tmp_path}/report.html"
        cluster_options = ["--scheduler", cluster.scheduler_address, "--store", str(tmp_path / "store")]
        with distributed.get_task_stream(client) as stream:
            assert main(["sweep", str(checkpoint), *options.split(), *cluster_options]) == 0
    assert len(stream.data) >= 40
    assert "Took 120 of 160 rows" in capsys.readouterr().out
