"""Simulated CUDA tensors, for a CPU-only build of torch.

They are CPU tensors with registered storage. They report a CUDA device, reject what CUDA tensors reject, and
return tagged addresses that are invalid on the host, so a CPU kernel that received one would crash.
"""

import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.cuda.simulator.memory import POISON

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_ADDRESS_TAG = 1 << 56
_get_host_address = torch._C._data_address
_SYNCHRONIZING_CALLS = {
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "equal",
    "allclose",
    "bincount",
    "nonzero",
}
_HOST_ONLY_CALLS = {"numpy", "__array__"}
_CROSS_DEVICE_CALLS = {"copy_", "__setitem__"}
_UNINITIALIZED_FACTORIES = {"empty", "new_empty", "empty_like"}


class SimulatedTensors(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._storages = weakref.WeakValueDictionary()
        self.synchronizations = []  # the calls that would synchronize with the GPU

    def list_allocations(self):
        storages = [storage for storage in self._storages.values() if storage.nbytes()]
        # Unlike `data_ptr`, this leaves a storage's copy-on-write mark.
        with torch._C.DisableTorchFunction():
            addresses = [
                _get_host_address(torch.empty(0, dtype=torch.uint8).set_(storage)) for storage in storages
            ]
        return [
            (address | _ADDRESS_TAG, address, storage.nbytes())
            for address, storage in zip(addresses, storages, strict=True)
        ]

    def get_storage_address(self, tensor):
        return _get_host_address(tensor) | _ADDRESS_TAG * self._is_on_gpu(tensor)

    def _is_on_gpu(self, tensor):
        return tensor.layout is torch.strided and id(tensor.untyped_storage()) in self._storages

    def _register(self, result):
        for tensor in _list_tensors(result):
            storage = tensor.untyped_storage()
            self._storages[id(storage)] = storage
        return result

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        if str(function).startswith("workbench."):
            with self:  # the package's operators call back into it
                return torch.overrides.redispatch_function(function, types, arguments, options)
        name = function.__self__.__name__ if name == "__get__" else name
        tensors = _list_tensors((arguments, options))
        has_gpu_operand = any(map(self._is_on_gpu, tensors))
        if name in ("to", "cuda", "cpu"):
            return self._move(name, arguments[0], arguments[1:], options)
        if options.get("device") is not None:
            requests_gpu, options["device"] = torch.device(options["device"]).type == "cuda", CPU
            if name in ("tensor", "as_tensor"):
                return self._move("to", function(*arguments, **options), (GPU if requests_gpu else CPU,), {})
            return (
                self._register_result(name, function(*arguments, **options))
                if requests_gpu
                else function(*arguments, **options)
            )
        if not has_gpu_operand:
            return function(*arguments, **options)
        if name in (device_attributes := {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}):
            return device_attributes[name]
        if name == "data_ptr":
            return function(*arguments) | _ADDRESS_TAG
        if name in _HOST_ONLY_CALLS:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if name in _SYNCHRONIZING_CALLS or (name == "copy_" and not self._is_on_gpu(tensors[0])):
            self.synchronizations.append(name)
        if name in _CROSS_DEVICE_CALLS:
            return function(*arguments, **options)
        checked = tensors[:1] if name == "__getitem__" else tensors
        if any(tensor.ndim and not self._is_on_gpu(tensor) for tensor in checked):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")
        return self._register_result(name, function(*arguments, **options))

    def _register_result(self, name, result):
        if name in _UNINITIALIZED_FACTORIES:
            result.untyped_storage().fill_(POISON)
        return self._register(result)

    def _move(self, name, tensor, arguments, options):
        was_on_gpu, is_copy = self._is_on_gpu(tensor), options.pop("copy", False)
        device, dtype = (GPU if name == "cuda" else CPU), None
        if name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
            if arguments and isinstance(arguments[0], torch.Tensor) and self._is_on_gpu(arguments[0]):
                device = GPU
        targets_gpu = was_on_gpu if device is None else device.type == "cuda"
        if targets_gpu != was_on_gpu:
            self.synchronizations.append("upload" if targets_gpu else "download")
        result = tensor.to(
            device=None if targets_gpu or was_on_gpu else device,
            dtype=dtype,
            copy=is_copy or targets_gpu != was_on_gpu,
        )
        return self._register(result) if targets_gpu else result


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
