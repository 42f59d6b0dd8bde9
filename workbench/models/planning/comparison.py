"""Measure a plan's file size, KL and throughput for the comparison table."""

import statistics
import timeit
from typing import Any

from torch import nn

from workbench.models.evaluation.context import EvaluationContext
from workbench.models.evaluation.quality import score_plan
from workbench.models.evaluation.throughput import measure_throughput
from workbench.models.export.contents import downcast_losslessly
from workbench.models.inference.modules import QuantizedWeight
from workbench.models.plans.plan import Plan

_TIMED_PASSES = 3


def build_comparison_row(
    context: EvaluationContext, label: str, plan: Plan, row: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Add the file size and the throughput to `row`, which is computed as in `evaluate` if it is None."""
    quantized_model = context.build_model(plan)
    row = row or score_plan(context, label, plan, quantized_model, lambda _: None)
    model = context.reference_model.model if quantized_model is None else quantized_model
    return row | {"file_megabytes": compute_file_bytes(model) / 1e6} | _measure_speed(context, model)


def compute_file_bytes(model: nn.Module) -> int:
    """Sum the tensors that an export writes, with dense ones in the narrowest exact dtype."""
    packed_pointers = {
        x.data_ptr()
        for module in model.modules()
        if isinstance(module, QuantizedWeight)
        for x in module.buffers()
    }
    tensors = {x.data_ptr(): x for x in model.state_dict().values() if hasattr(x, "data_ptr")}
    return sum(
        (x if pointer in packed_pointers else downcast_losslessly(x, model)).nbytes
        for pointer, x in tensors.items()
    )


def _measure_speed(context: EvaluationContext, model: nn.Module) -> dict[str, float]:
    if context.reference_model.is_language_model:
        throughput = measure_throughput(model)
        return {"decode_tokens_per_s": throughput.decode, "prefill_tokens_per_s": throughput.prefill}
    microbatch = next(context.scoring_batch.iter_microbatches())
    # The first pass packs the weights and loads the kernels.
    seconds = timeit.repeat(
        lambda: context.reference_model.run_forward(microbatch, model), number=1, repeat=_TIMED_PASSES + 1
    )[1:]
    return {"samples_per_s": len(microbatch) / statistics.median(seconds)}
