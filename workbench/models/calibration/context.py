"""Calibration with caching, shared by `quantize_model`, `evaluate`, `sensitivity` and `recommend`."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.methods.layer import CalibratedWeight
from workbench.methods.layer_config import LayerConfig
from workbench.methods.moments import InputMoments
from workbench.models.calibration.cache import CachedResults, CacheKey, CalibrationCache
from workbench.models.calibration.layer_inputs import LayerInputs, ReferenceInputs
from workbench.models.calibration.layer_job import LayerJob
from workbench.models.loading.batches import Batch
from workbench.models.loading.layers import Layer
from workbench.models.loading.reference_model import ReferenceModel
from workbench.models.plans.plan import Plan, ResultKey, Results
from workbench.progress import create_progress_bar


class CalibrationContext:
    """Calibrates the layers of one model, and runs only the jobs whose results are not in `cache`."""

    def __init__(self, reference_model: ReferenceModel, cache: CalibrationCache, progress: bool) -> None:
        self._reference_model, self._cache, self._progress = reference_model, cache, progress

    def calibrate(self, requests: Iterable[ResultKey], inputs: LayerInputs | None) -> Results:
        """Return the result for each (layer name, config), after at most one pass over `inputs`.

        `inputs` may be None if no method needs them.
        """
        cache_keys = {request: _build_cache_key(*request, inputs) for request in requests}
        if missing_keys := [key for key in cache_keys.values() if key not in self._cache]:
            self._run_jobs(missing_keys, inputs)
        return CachedResults(self._cache, cache_keys)

    def calibrate_plans(self, plans: Sequence[tuple[Plan, Batch | None]]) -> list[Results]:
        """Return the results for each (plan, calibration batch), after at most one pass over each batch.

        Results in a plan's provenance are reused. Round-to-nearest is faster than reading the cache, so it
        is left to `get_or_compute_result`.
        """
        reusable = [self._get_reusable_results(plan, batch) for plan, batch in plans]
        requests: dict[Batch | None, list[ResultKey]] = defaultdict(list)
        for (plan, batch), results in zip(plans, reusable, strict=True):
            requests[batch] += [
                (name, config)
                for name, config in plan.quantized_choices.items()
                if config.method != "rtn" and (name, config) not in results
            ]
        computed: dict[Batch | None, Any] = {}
        for batch, batch_requests in requests.items():
            inputs = None if batch is None else ReferenceInputs(self._reference_model, batch)
            computed[batch] = self.calibrate(batch_requests, inputs)
        return [
            ChainMap(results, computed[batch]) for (_, batch), results in zip(plans, reusable, strict=True)
        ]

    def _get_reusable_results(self, plan: Plan, batch: Batch | None) -> Any:
        """Return the results in the plan's provenance, unless they are for another model or batch."""
        provenance = plan.provenance
        if provenance is None or provenance.fingerprint != self._reference_model.fingerprint:
            return {}
        return provenance.results if batch is None or batch.equals(provenance.batch) else {}

    def _run_jobs(self, keys: list[CacheKey], inputs: LayerInputs | None) -> None:
        """Run each layer's jobs as soon as its moments are complete, so that the moments can be freed."""
        keys_by_layer: dict[Layer, list[CacheKey]] = defaultdict(list)
        for key in keys:
            keys_by_layer[self._reference_model.layers[key.layer_name]].append(key)
        element_count = sum(layer.element_count for layer in keys_by_layer)
        with create_progress_bar("Calibrating", element_count, self._progress) as bar:

            def run_layer_jobs(layer: Layer, moments: InputMoments | None) -> None:
                for key in keys_by_layer[layer]:
                    self._cache[key] = LayerJob.from_layer(layer, key.config, moments).run()
                bar.update(layer.element_count)

            observed_layers = []
            for layer, layer_keys in keys_by_layer.items():
                if needs_inputs(key.config for key in layer_keys):
                    observed_layers.append(layer)
                else:
                    run_layer_jobs(layer, None)
            if observed_layers:
                assert inputs is not None
                with_hessian = any(key.config.needs_hessian for key in keys)
                inputs.stream_moments(observed_layers, with_hessian, run_layer_jobs)


def get_or_compute_result(results: Results, layer: Layer, config: LayerConfig) -> CalibratedWeight:
    """Look up the layer's result, or compute it if it is absent, in which case it must need no inputs."""
    return results.get((layer.name, config)) or LayerJob.from_layer(layer, config).run()


def needs_inputs(configs: Iterable[LayerConfig]) -> bool:
    return any(config.steps.needs_inputs for config in configs)


def _build_cache_key(layer_name: str, config: LayerConfig, inputs: LayerInputs | None) -> CacheKey:
    if not needs_inputs([config]):
        return CacheKey(layer_name, config, "")
    assert inputs is not None
    return CacheKey(layer_name, config, inputs.get_digest(layer_name))
