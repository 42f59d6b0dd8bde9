"""Read the weights of an ONNX model. A tensor's consumers determine its role and its layout."""

import re
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from workbench.ops.arrays import as_tensor
from workbench.sources.onnx_dataflow import Dataflow, Use
from workbench.sources.onnx_weights import classify_weight, derive_weight_name, get_layer_name
from workbench.sources.quantized_checkpoints import build_already_quantized_error
from workbench.sources.roles import Role, is_head
from workbench.sources.stored import (
    Contents,
    FileSnapshot,
    build_corrupt_file_error,
    check_file_has_data,
    import_optional_dependency,
    resolve_referenced_file,
    translate_parse_errors,
)
from workbench.sources.tensors import FLOAT_DTYPES, TensorEntry

_FILE_DESCRIPTION = "an ONNX model"
_QUANTIZED_OPERATOR = re.compile("Dequantize|Quantized|Integer|NBits|Bnb4|^Q(Linear|Gemm|Attention|MoE)")
_CODE_DTYPES = re.compile(r"u?int[248]|float[48]_.*")


def read_onnx(path: Path) -> Contents:
    onnx, contents = import_optional_dependency("onnx", "onnx", path), Contents()
    with translate_parse_errors(path, _FILE_DESCRIPTION):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.HasField("graph"):
            raise ValueError("it has no graph")
        if model.functions:  # a function call would hide the operator that consumes a weight
            model = import_optional_dependency("onnx.inliner", "onnx", path).inline_local_functions(model)
        dataflow = Dataflow(onnx, model.graph)
    contents.left_out |= dict.fromkeys(dataflow.sparse_names, "not a dense tensor with data")
    stored_names = {value.name for value in dataflow.constants}
    for value, tensor in dataflow.constants.items():
        # Some converters keep weights in Constant nodes, but most of those hold only sizes and factors.
        is_listed = value in dataflow.initializers or len(tensor.dims) > 1
        if not is_listed and prod(tensor.dims) < 2:
            continue
        entry = _build_entry(onnx, path, tensor)
        with translate_parse_errors(path, _FILE_DESCRIPTION):
            uses = list(dataflow.iterate_uses(value, entry))
            role, weight_use = classify_weight(uses)
        _reject_codes(path, value.name, entry, uses, is_weight=weight_use is not None)
        name = value.name
        if weight_use:
            name, entry = derive_weight_name(name, weight_use, dataflow), weight_use.entry
            if is_head(name) or is_head(f"{get_layer_name(weight_use.node)}.weight"):
                role = Role.HEAD
            contents.is_model = True
        elif not is_listed:
            continue
        key, copy_count = name, 1
        while key in contents.entries or (key != value.name and key in stored_names):
            copy_count += 1
            key = f"{name} ({copy_count})"
        contents.entries[key] = entry
        if uses and len(entry.shape) > 1:  # other tensors get their role from their name
            contents.roles[key] = role
    return contents


def _reject_codes(path: Path, name: str, entry: TensorEntry, uses: list[Use], is_weight: bool) -> None:
    operators = [use.node.operator for use in uses if _QUANTIZED_OPERATOR.search(use.node.operator)]
    is_operand = any(len(entry.shape) > 1 or "Bnb4" in operator for operator in operators)
    if (is_operand and not entry.is_float) or (is_weight and _CODE_DTYPES.fullmatch(entry.dtype)):
        raise build_already_quantized_error(str(path), f"{name} is {entry.dtype}")


def _build_entry(onnx: Any, path: Path, tensor: Any) -> TensorEntry:
    with translate_parse_errors(path, _FILE_DESCRIPTION):
        dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        if dtype.name not in FLOAT_DTYPES:
            return TensorEntry(shape, dtype.name, _reject_non_float_read)
        if not onnx.external_data_helper.uses_external_data(tensor):
            return TensorEntry.from_tensor(as_tensor(onnx.numpy_helper.to_array(tensor).copy()))
        external_info = onnx.external_data_helper.ExternalDataInfo(tensor)
    # The library would read the data into memory, and rejects the symbolic links in the hub's cache.
    data_path = resolve_referenced_file(path, external_info.location)
    if not data_path.is_file():
        raise FileNotFoundError(
            f"{data_path} is missing, and {path.name} stores its weights there; copy it too."
        )
    check_file_has_data(data_path)
    snapshot, offset, byte_count = (
        FileSnapshot.from_path(data_path),
        external_info.offset or 0,
        prod(shape) * dtype.itemsize,
    )
    if (
        min(shape, default=0) < 0
        or offset + byte_count > snapshot.size
        or external_info.length not in (None, byte_count)
    ):
        raise build_corrupt_file_error(data_path, f"the data of {path.name}", f"{tensor.name} does not fit")
    return TensorEntry(shape, dtype.name, partial(snapshot.read_tensor, offset, shape, dtype.name))


def _reject_non_float_read() -> Any:
    raise ValueError("Only the float tensors of an ONNX model are read.")
