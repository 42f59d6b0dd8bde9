"""The job that measures one tensor of a sweep."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from workbench.jobs.hashing import hash_content
from workbench.jobs.job import JobCache
from workbench.ops.arrays import Array
from workbench.ops.blocks import Matrix
from workbench.ops.devices import CPU
from workbench.ops.seeds import pin_seed
from workbench.schemes import Scheme
from workbench.sources.tensors import TensorEntry
from workbench.sweeps.error_sums import compute_error_sums
from workbench.sweeps.error_table import OUTPUT_SQNR, RowBatch, compute_result_columns
from workbench.sweeps.grid import MEASUREMENT_SEED, Trial, pin_trial_seed
from workbench.sweeps.layer_inputs import LayerEvaluator

_ELEMENTS_PER_BATCH = 1 << 30  # tensor elements times the batch's cost
_MIN_BATCH_COST = 16  # amortizes one read of the tensor
_SEARCH_COST = 40  # a scheme without a scale search costs 1


@dataclass(frozen=True)
class TensorJob:
    """The `Job` that measures `trials` on one tensor."""

    name: str
    entry: TensorEntry
    trials: Sequence[Trial]
    inputs: Mapping[str, Array]  # other arrays that the results depend on, such as "importance"
    detailed: bool
    device: torch.device | None  # None selects the tensor's device
    is_cached: bool  # the rows are written to a store
    expected_key: str | None = None  # the key of an earlier cache lookup for this tensor

    module_name = __name__

    @property
    def input_element_count(self) -> int:
        return math.prod(self.entry.shape)

    @property
    def has_inputs_in_memory(self) -> bool:
        return self.entry.in_memory

    def load_inputs(self) -> Self:
        return replace(self, entry=TensorEntry.from_tensor(self.entry.read()))

    def exclude_trials(self, finished_trials: Sequence[Trial]) -> Self:
        finished_names = set(map(str, finished_trials))
        return replace(self, trials=[trial for trial in self.trials if str(trial) not in finished_names])

    def compute_cache_key(self) -> str:
        return self._hash_inputs(self._read_matrix())

    def run(self, cache: JobCache[RowBatch] | None = None) -> Iterator[RowBatch]:
        matrix = self._read_matrix()
        cache_key = (self.expected_key or self._hash_inputs(matrix)) if self.is_cached else None
        remaining_job: TensorJob | None = self
        if cache_key and cache:
            cached_batch, remaining_job = cache.load_results(self, cache_key)
            yield cached_batch
        if remaining_job is None:
            return
        for batch in _measure_trials(remaining_job, matrix):
            # A model in training, or an overwritten file, would permanently store wrong rows under this key.
            if cache_key and self._hash_inputs(matrix) != cache_key:
                raise ValueError(f"Tensor {self.name!r} changed while it was being swept; sweep it again.")
            yield batch._replace(cache_key=cache_key)

    def _read_matrix(self) -> Matrix:
        """Read the tensor without copying it to a GPU, which a fully cached tensor never needs."""
        x = self.entry.read()
        return Matrix(x.cpu() if self.device == CPU and isinstance(x, torch.Tensor) else x)

    def _hash_inputs(self, matrix: Matrix) -> str:
        """Hash the tensor, `inputs` and the device type, which determines the order of summation."""
        inputs = [part for name in sorted(self.inputs) for part in (name, self.inputs[name])]
        return hash_content(matrix.values, (self.device or matrix.values.device).type, *inputs)


def _measure_trials(job: TensorJob, matrix: Matrix) -> Iterator[RowBatch]:
    """Measure schemes with the fused kernel; methods and output errors one at a time, on the CPU.

    The latter need the dequantized tensor, which the fused kernel never materializes.
    """
    has_inputs = "scored" in job.inputs
    fused_schemes = [] if has_inputs else [trial for trial in job.trials if isinstance(trial, Scheme)]
    if fused_schemes:
        device_matrix = matrix if job.device is None else Matrix(matrix.values.to(job.device))
        for batch in _split_into_batches(fused_schemes, matrix.element_count):
            seeded_schemes = [
                pin_seed(scheme, MEASUREMENT_SEED) if scheme.draws_seed else scheme for scheme in batch
            ]
            sums = np.concatenate(
                list(
                    compute_error_sums(
                        device_matrix, seeded_schemes, job.detailed, job.inputs.get("importance")
                    )
                )
            )
            yield RowBatch(
                job.name, batch, compute_result_columns(device_matrix, batch, sums, job.detailed), None
            )
    if len(fused_schemes) < len(job.trials):
        evaluator = LayerEvaluator(matrix, job.inputs, job.trials)
        for trial in job.exclude_trials(fused_schemes).trials:
            sums, output_sqnr = evaluator.measure_trial(pin_trial_seed(trial), job.detailed)
            output_columns = {OUTPUT_SQNR: np.array([output_sqnr])} if has_inputs else {}
            yield RowBatch(
                job.name,
                [trial],
                {**compute_result_columns(matrix, [trial], sums[None], job.detailed), **output_columns},
                None,
            )


def _split_into_batches(schemes: Sequence[Scheme], element_count: int) -> Iterator[Sequence[Scheme]]:
    """Yield batches of under a second's work where possible, because Ctrl-C takes effect between them."""
    budget, start, cost = max(_MIN_BATCH_COST, _ELEMENTS_PER_BATCH // element_count), 0, 0
    for stop, scheme in enumerate(schemes, start=1):
        cost += _SEARCH_COST if scheme.search else 1
        if cost >= budget or stop == len(schemes):
            yield schemes[start:stop]
            start, cost = stop, 0
