"""Passes unusual tensors to each argument of each operation. Run it in a subprocess: it may crash."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.two_tensor import TwoTensor
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import workbench as wb
from workbench.interop import bitsandbytes, deepspeed, gguf, tilekernels, torch_dtypes
from workbench.models.inference.dense_view import DenseView

SIZE = 256


class Subclass(torch.Tensor):
    pass


class EmptyWrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def resize_storage(x, byte_count):
    x.untyped_storage().resize_(byte_count)
    return x


def escape_transform(transform, x):
    escaped = []
    transform(lambda wrapped: (escaped.append(wrapped), wrapped.float().sum())[1])(x)
    return escaped[0]


def map_file(x, removed_bytes, directory):
    path = Path(tempfile.mkdtemp(dir=directory)) / "values.npy"
    np.save(path, x.numpy())
    array = np.load(path, mmap_mode="r+")
    with path.open("r+b") as file:
        file.truncate(max(0, path.stat().st_size - removed_bytes))
    return array


def map_truncated_tensor(x, directory):
    path = Path(tempfile.mkdtemp(dir=directory)) / "values.pt"
    torch.save(torch.cat([x.new_zeros(1 << 16), x.flatten()]), path)
    tensor = torch.load(path, mmap=True)[1 << 16 :].view(x.shape)
    path.write_bytes(b"")
    return tensor


def quantize_with_torchao(x):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(x)
    quantize_(layer, Int8WeightOnlyConfig())
    return layer.weight.detach()


def misalign(x):
    array = np.frombuffer(bytearray(x.nbytes + 1), x.numpy().dtype, offset=1).reshape(x.shape)
    array[...] = x.numpy()
    return array


def create_in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


def build_converters(directory):
    """Return the converters whose results must be accepted, and those whose results may be rejected."""
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=torch.distributed.HashStore())
    mesh = DeviceMesh("cpu", [0])
    accepted = {
        "parameter": lambda x: nn.Parameter(x, requires_grad=False),
        "subclass": lambda x: x.as_subclass(Subclass),
        "layer weight": lambda x: DenseView(x.shape, x, lambda: x),
        "negative view": lambda x: torch._neg_view(-x) if x.is_floating_point() else x,
        "inference tensor": create_in_inference_mode,
        "shared memory": lambda x: x.share_memory_(),
        "strided": lambda x: torch.stack([x, x], -1)[..., 1],
        "offset": lambda x: torch.stack([x, x])[1],
        "unmasked array": lambda x: np.ma.array(x.numpy(), mask=False),
        "misaligned array": misalign,
        "big-endian array": lambda x: x.numpy().astype(x.numpy().dtype.newbyteorder(">")),
        "memmap": lambda x: map_file(x, 0, directory),
    }
    rejectable = {
        "zero tensor": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
        "torchao int8": quantize_with_torchao,
        "torchao mx": lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn),
        "two tensors": lambda x: TwoTensor(x, x.clone()),
        "empty wrapper": lambda x: torch.Tensor._make_wrapper_subclass(EmptyWrapper, x.shape, dtype=x.dtype),
        "dtensor": lambda x: DTensor.from_local(x, mesh),
        "fake": lambda x: FakeTensorMode().from_tensor(x),
        "meta": lambda x: x.to("meta"),
        "uninitialized": lambda x: nn.UninitializedParameter(),
        "nested": lambda x: torch.nested.nested_tensor(list(x)),
        "jagged": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
        "coo": torch.Tensor.to_sparse,
        "csr": torch.Tensor.to_sparse_csr,
        "csc": torch.Tensor.to_sparse_csc,
        "bsr": lambda x: x.to_sparse_bsr((2, 2)),
        "mkldnn": torch.Tensor.to_mkldnn,
        "qint8": lambda x: torch.quantize_per_tensor(x.float(), 1.0, 0, torch.qint8),
        "quint4": lambda x: torch.quantize_per_tensor(x.float(), 1.0, 0, torch.quint4x2),
        "vmap wrapper": lambda x: escape_transform(torch.vmap, x[None]),
        "grad wrapper": lambda x: escape_transform(torch.func.grad, x),
        "functional wrapper": lambda x: escape_transform(torch.func.functionalize, x),
        "functional tensor": torch._to_functional_tensor,
        "conjugate": lambda x: x.to(torch.complex64).conj(),
        "freed storage": lambda x: resize_storage(x, 0),
        "short storage": lambda x: resize_storage(x, x.nbytes - 1),
        "short strided storage": lambda x: resize_storage(torch.stack([x, x], -1)[..., 1], x.nbytes),
        "freed parameter": lambda x: resize_storage(nn.Parameter(x, x.is_floating_point()), 0),
        "freed subclass": lambda x: resize_storage(x, 0).as_subclass(Subclass),
        "freed negative view": lambda x: resize_storage(torch._neg_view(x), 0),
        "masked tensor": lambda x: torch.masked.masked_tensor(x, torch.zeros(x.shape, dtype=torch.bool)),
        "masked array": lambda x: np.ma.array(x.numpy(), mask=True),
        "emptied memmap": lambda x: map_file(x, 1 << 30, directory),
        "view of a memmap short by one byte": lambda x: np.asarray(map_file(x, 1, directory))[...],
        "truncated torch map": lambda x: map_truncated_tensor(x, directory),
        "object array": lambda x: x.numpy().astype(object),
    }
    return accepted, rejectable


def build_calls():
    """Return, for each argument under test, a valid value and a function of that argument alone."""
    x = torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    vector, codes, scale = x[0].abs() + 1, (x > 0).to(torch.uint8), torch.tensor(0.5)
    q, zeros, planes = wb.quantize(x, "int4-g32"), torch.zeros(SIZE, dtype=torch.int32), wb.bitpack(codes, 1)
    layer, images = wb.quantize_model(nn.Linear(SIZE, 8), "int4-g32"), codes.view(4, 64, 16, 16)
    fp8, fp8_scales = tilekernels.cast(x, "e4m3", (1, 32))
    data, parameters = deepspeed.quantize(x, 4, 8, deepspeed.Symmetric)
    nf4, state = bitsandbytes.quantize_4bit(x)
    elements, mx_scales, _ = torch_dtypes.to_torch(wb.quantize(x, "e4m3-g32-f32"))
    wb.linear(x, q)  # enables the fast path
    return {
        "quantize": (x, lambda value: wb.quantize(value, "int4-g32").dequantize()),
        "fake_quantize": (x, lambda value: wb.fake_quantize(value, "int4-g32")),
        "importance": (vector, lambda value: wb.fake_quantize(x, "int4-g32-search", importance=value)),
        "sweep": (
            x,
            lambda value: wb.sweep(value, schemes=["int4-g32"], progress=False)["mse"].to_numpy(float),
        ),
        "linear": (x, lambda value: wb.linear(value, q)),
        "linear bias": (vector, lambda value: wb.linear(x, q, value)),
        "layer": (x, torch.no_grad()(layer)),
        "per tensor": (x, lambda value: wb.quantize_per_tensor(value, 0.1, 3)),
        "per tensor scale": (scale, lambda value: wb.quantize_per_tensor(x, value, 3)),
        "per tensor codes": (codes, lambda value: wb.dequantize_per_tensor(value, 0.1, 3)),
        "per channel scales": (vector, lambda value: wb.quantize_per_channel(x, value, zeros, 0)),
        "per channel zero points": (
            zeros + 1,
            lambda value: wb.dequantize_per_channel(codes, vector, value, 0),
        ),
        "int_matmul a": (codes, lambda value: wb.int_matmul(value, codes)),
        "int_matmul b": (codes, lambda value: wb.int_matmul(codes, wb.prepack(value))),
        "int_matmul bias": (zeros + 1, lambda value: wb.int_matmul(codes, codes, bias=value)),
        "multiplier": (vector, lambda value: wb.int_matmul(codes, codes, epilogue=wb.ScaleToFloat(value))),
        "conv x": (images, lambda value: wb.int_conv2d(value, images)),
        "conv weight": (images, lambda value: wb.int_conv2d(images, value)),
        "bitpack": (codes, lambda value: wb.bit_matmul(wb.bitpack(value, 1), planes)),
        "calibrate weight": (x, lambda value: wb.calibrate_weight(value, "int4-g32").dequantize()),
        "calibrate inputs": (
            x,
            lambda value: wb.calibrate_weight(x[:4], "int4-g32", "search", value).dequantize(),
        ),
        "tilekernels": (x, lambda value: tilekernels.cast(value, "e4m3", (1, 32))[1]),
        "tilekernels scales": (
            fp8_scales,
            lambda value: tilekernels.cast_back((fp8, value), "fp32", (1, 32)),
        ),
        "deepspeed": (x, lambda value: deepspeed.quantize(value, 4, 8, deepspeed.Symmetric)[0]),
        "deepspeed params": (
            parameters,
            lambda value: deepspeed.dequantize(data, value, 4, 8, deepspeed.Symmetric),
        ),
        "bitsandbytes": (nf4, lambda value: bitsandbytes.dequantize_4bit(value, state)),
        "absmax": (
            state["absmax"],
            lambda value: bitsandbytes.dequantize_4bit(nf4, state | {"absmax": value}),
        ),
        "gguf": (
            gguf.to_bytes(wb.quantize(x, "q4_0")),
            lambda value: gguf.from_bytes(value, "q4_0").dequantize(),
        ),
        "from_torch": (
            mx_scales,
            lambda value: torch_dtypes.from_torch(elements, value, scheme="e4m3-g32-f32").dequantize(),
        ),
        # These may reject any input.
        "*part": (
            q.parts["codes"],
            lambda value: wb.QuantizedTensor(q.scheme, q.shape, {**q.parts, "codes": value}).dequantize(),
        ),
        "*in place": (x, lambda value: deepspeed.ds_quantize_fp32(value, 4, 8)),
    }


def run_call(call, value):
    try:
        result = call(value)
    except Exception as error:
        return error
    return np.array(result.tolist())


def find_failures(directory):
    """Yield a description of each incorrect result."""
    warnings.simplefilter("ignore")
    (accepted, rejectable), created = build_converters(directory), set()
    for call_name, (value, call) in build_calls().items():
        expected = run_call(call, value.clone())
        for variant, convert in (accepted | rejectable).items():
            try:
                unusual = convert(value.clone())
            except (AssertionError, TypeError, ValueError, RuntimeError, IndexError):
                continue  # torch has no such tensor of this shape or dtype
            created.add(variant)
            print(call_name, variant, flush=True)  # identifies a crash
            result = run_call(call, unusual)
            if isinstance(result, Exception):
                is_correct = variant in rejectable or call_name.startswith("*")
            elif variant == "zero tensor":
                is_correct = np.array_equal(result, run_call(call, torch.zeros_like(value)))
            elif variant.startswith("torchao"):
                is_correct = np.array_equal(result, run_call(call, convert(value.clone()).dequantize()))
            else:
                is_correct = not variant.startswith("masked") and np.array_equal(result, expected)
            if not is_correct:
                yield f"{call_name}, {variant}: {repr(result)[:200]}"
    yield from (f"{variant} was never created" for variant in (accepted | rejectable).keys() - created)
