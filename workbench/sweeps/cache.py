"""The rows of error tables in a result store."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.jobs.code_hash import compute_code_hash
from workbench.jobs.result_store import ResultStore, StorePath
from workbench.sweeps.error_table import RowBatch
from workbench.sweeps.tensor_job import TensorJob

_CODE_HASH = compute_code_hash(__name__)


class SweepCache:
    """The `JobCache` of a sweep. A stored row is reused if it has all of `column_names`."""

    def __init__(self, path: StorePath, column_names: Sequence[str]) -> None:
        self.store, self._column_names = ResultStore(path, "errors", _CODE_HASH), column_names
        self._element_counts = {batch["values"][0] for batch in self.store.iterate_batches()}

    def may_contain(self, job: TensorJob) -> bool:
        return job.input_element_count in self._element_counts

    def load_results(self, job: TensorJob, cache_key: str) -> tuple[RowBatch, TensorJob | None]:
        stored_columns = self.store.find_rows(cache_key, ["scheme", *self._column_names])
        row_by_scheme = {name: index for index, name in enumerate(stored_columns.pop("scheme"))}
        trials = [trial for trial in job.trials if str(trial) in row_by_scheme]
        row_indices = [row_by_scheme[str(trial)] for trial in trials]
        columns = {name: column[row_indices] for name, column in stored_columns.items()}
        batch = RowBatch(job.name, trials, columns, cache_key, is_from_store=True)
        remaining_job = replace(job.exclude_trials(trials), expected_key=cache_key)
        return batch, remaining_job if remaining_job.trials else None

    def save_results(self, batch: RowBatch) -> None:
        assert batch.cache_key is not None
        labels = {"tensor": [batch.tensor_name] * len(batch.trials), "scheme": list(map(str, batch.trials))}
        self.store.add_rows(batch.cache_key, labels | batch.columns)
        self._element_counts.add(batch.columns["values"][0])
