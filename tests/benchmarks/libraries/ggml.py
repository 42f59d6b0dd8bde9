"""ggml, from the shared libraries that llama-cpp-python compiles for this processor."""

import ctypes
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_bool, c_int, c_int64, c_size_t, c_void_p
from importlib.metadata import files
from itertools import pairwise

import numpy as np
from gguf import GGMLQuantizationType, quant_shape_to_byte_shape

from tests.benchmarks.cases import Case, build_cast_case, build_checker, get_thread_count
from tests.benchmarks.workloads import Cast, Linear

# our format -> ggml's nearest types; its integer groups hold 32 values
TYPES = {
    "int4": ("q4_0", "q4_1"),
    "int8": ("q8_0",),
    "q4_k": ("q4_K",),
    **{name: (name,) for name in ("mxfp4", "nvfp4", "q4_0", "q8_0", "iq4_nl")},
}
LOG_LEVEL_WARNING = 3

_path = next(file for file in files("llama-cpp-python") if file.match("llama_cpp/lib/*ggml-cpu.*"))
_library = ctypes.CDLL(str(_path.locate()))  # its symbols include those of ggml-base, which it links
_thread_pool = ThreadPoolExecutor(get_thread_count())


class InitParameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def call_ggml(name, *arguments, returns=c_void_p):
    """Call a C function; arrays are passed as pointers, and integers and handles as 64 bits."""

    def convert(argument):
        if isinstance(argument, np.ndarray):
            return argument.ctypes
        return c_int64(argument) if isinstance(argument, int) else argument

    function = getattr(_library, name)
    function.restype = returns
    return function(*map(convert, arguments))


@ctypes.CFUNCTYPE(None, c_int, ctypes.c_char_p, c_void_p)
def _log_warnings(level, text, _):
    if level >= LOG_LEVEL_WARNING:
        sys.stderr.buffer.write(text)


call_ggml("ggml_log_set", _log_warnings, None)
call_ggml("ggml_cpu_init")


def convert_rows(name, source, target, columns):
    """Split the rows among the thread pool, since ggml's row functions are single-threaded."""
    bounds = np.linspace(0, len(source), get_thread_count() + 1, dtype=int).tolist()
    first, *others = ((name, source[i:j], target[i:j], (j - i) * columns) for i, j in pairwise(bounds))
    pending = [_thread_pool.submit(call_ggml, *arguments) for arguments in others]
    call_ggml(*first)
    for future in pending:
        future.result()
    return target


def build_codec(type_name, shape):
    """Return an encoder and a decoder, each writing into a buffer that it reuses."""
    codes = np.zeros(quant_shape_to_byte_shape(shape, GGMLQuantizationType[type_name.upper()]), np.uint8)
    values = np.zeros(shape, np.float32)
    return (
        lambda x: convert_rows(f"quantize_row_{type_name}", x, codes, shape[1]),
        lambda q: convert_rows(f"dequantize_row_{type_name}", q, values, shape[1]),
    )


def build_cast_cases(workload):
    if workload.dtype == "f32":
        for type_name in TYPES.get(workload.format, ()):
            x = workload.make_input()
            yield build_cast_case(workload, type_name, x, *build_codec(type_name, x.shape))


def get_repacking_buffer_type():
    """Return the buffer type in which ggml interleaves weights for its fastest kernels."""
    registry = call_ggml("ggml_backend_cpu_reg")
    address = call_ggml("ggml_backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    list_types = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)
    return list_types(call_ggml("ggml_backend_reg_dev_get", registry, 0))[0]


def build_matmul_call(workload, type_name, codes, weight_buffer_type):
    """Return a call that computes a graph of one matmul for each copy of the weights."""
    x, weight_type = workload.make_input(), int(GGMLQuantizationType[type_name.upper()])
    weight_context, context = (call_ggml("ggml_init", InitParameters(1 << 22, None, True)) for _ in range(2))
    weights = [
        call_ggml("ggml_new_tensor_2d", weight_context, weight_type, workload.k, workload.n)
        for _ in range(workload.copies)
    ]
    activations = call_ggml(
        "ggml_new_tensor_2d", context, int(GGMLQuantizationType.F32), workload.k, workload.m
    )
    outputs = [call_ggml("ggml_mul_mat", context, weight, activations) for weight in weights]
    buffers = [
        call_ggml("ggml_backend_alloc_ctx_tensors_from_buft", weight_context, weight_buffer_type),
        call_ggml(
            "ggml_backend_alloc_ctx_tensors_from_buft", context, call_ggml("ggml_backend_cpu_buffer_type")
        ),
    ]
    graph, backend = call_ggml("ggml_new_graph", context), call_ggml("ggml_backend_cpu_init")
    call_ggml("ggml_backend_cpu_set_n_threads", backend, get_thread_count())
    call_ggml("ggml_backend_tensor_set", activations, x, 0, x.nbytes)
    for weight, node in zip(weights, outputs, strict=True):
        call_ggml("ggml_backend_tensor_set", weight, codes, 0, codes.nbytes)
        call_ggml("ggml_build_forward_expand", graph, node)
    data = call_ggml("ggml_get_data", outputs[0], returns=POINTER(ctypes.c_float))
    output = np.ctypeslib.as_array(data, (workload.m, workload.n))

    def run():
        call_ggml("ggml_backend_graph_compute", backend, graph)
        return output

    for buffer in buffers:
        weakref.finalize(run, call_ggml, "ggml_backend_buffer_free", buffer)
    return run


def build_linear_cases(workload):
    if workload.activations != "int8" or workload.format not in TYPES:
        return
    type_name = TYPES[workload.format][0]
    encode, decode = build_codec(type_name, (workload.n, workload.k))
    codes = encode(workload.make_weight())
    layouts = {"plain": call_ggml("ggml_backend_cpu_buffer_type")}
    # Requesting a layout without a kernel for this processor crashes.
    if type_name in ("q4_0", "mxfp4") and call_ggml("ggml_cpu_has_avx2", returns=c_int):
        layouts["repacked"] = get_repacking_buffer_type()
    for layout, buffer_type in layouts.items():
        run = build_matmul_call(workload, type_name, codes, buffer_type)
        yield Case(f"mul_mat {type_name} {layout}", run, build_checker(workload, decode(codes)))


CASES = {Cast: build_cast_cases, Linear: build_linear_cases}
