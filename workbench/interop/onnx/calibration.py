"""Run a float model on calibration batches to find the ranges of its activations."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped]
import torch

from workbench.interop.onnx.graphs import Batch, Graph, Source, build_input_feed
from workbench.interop.onnx.placement import Placement
from workbench.interop.onnx.ranges import METHODS, Observer
from workbench.interop.onnx.smoothing import format_channel_key


def calibrate(
    model: Source,
    batches: Iterable[Batch],
    method: str = "minmax",
    *,
    percentile: float = 99.999,
    exclude: Collection[str] = (),
) -> dict[str, tuple[float, float]]:
    """Return the (low, high) range of each activation that `quantize_static` quantizes, by tensor name.

    The input of a MatMul with a weight matrix also has a range for each channel, as "name[channel]".
    A batch is an array, or a dict of arrays by input name. Batches are read once and not retained.
    "minmax" clips nothing, "percentile" clips at most 100 - `percentile` percent of the values at each
    end, and "mse" minimizes the squared error of uint8 codes. `exclude` names nodes to leave in float.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, got {method!r}.")
    if not 50 < percentile <= 100:
        raise ValueError(f"percentile must be above 50 and at most 100, got {percentile}.")
    if isinstance(batches, Mapping | np.ndarray | torch.Tensor):
        raise TypeError("batches must be a list or iterator of batches; for a single batch, pass [batch].")
    graph = Graph(model)
    placement = Placement(graph, exclude)
    observers = {
        name: Observer(name, method, percentile, name in placement.smoothable) for name in placement.observed
    }
    computed_names = [name for name in observers if name not in graph.inputs]
    graph.model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in computed_names if name not in graph.outputs
    )
    session = onnxruntime.InferenceSession(
        graph.model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    has_values = False
    for batch in batches:
        arrays = build_input_feed(graph.inputs, batch)
        has_values |= any(array.size for array in arrays.values())
        arrays |= dict(
            zip(computed_names, session.run(computed_names, arrays) if computed_names else [], strict=True)
        )
        for name, observer in observers.items():
            observer.add(arrays[name])
    if not has_values:
        raise ValueError("There is nothing to calibrate on: batches is empty, or is an exhausted iterator.")
    return {name: observer.compute_range() for name, observer in observers.items()} | {
        format_channel_key(name, channel): channel_range
        for name, observer in observers.items()
        for channel, channel_range in enumerate(observer.get_channel_ranges())
    }
