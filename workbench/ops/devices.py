"""Validation of devices and of tensors' placement."""

import torch

from workbench.ops.backend import DEVICE_TYPES, get_backend, get_device_backend

Device = str | torch.device
CPU = torch.device("cpu")


def validate_device(device: Device) -> torch.device:
    """Parse `device`, and raise ValueError unless the kernels can run on it."""
    try:
        parsed = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be 'cpu', 'cuda' or like 'cuda:1', not {device!r}.") from None
    if parsed.type not in DEVICE_TYPES:
        raise ValueError(f"The kernels run on the CPU and on CUDA, not on {parsed}.")
    return get_device_backend(parsed).resolve_device(parsed)


def can_read_values(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's values exist, which they do not during CUDA graph capture."""
    return not get_backend(tensor).is_capturing()


def check_not_capturing(tensor: torch.Tensor) -> None:
    """Raise during graph capture. Call this before caching anything that is computed from `tensor`."""
    if not can_read_values(tensor):
        raise ValueError(
            "The first call with these weights packs them, which a CUDA graph would only record: "
            "make the call once before capturing it."
        )


def check_same_device(**tensors: torch.Tensor | None) -> None:
    """Raise unless the tensors share a device, since another device's address would crash a kernel."""
    for tensor in tensors.values():  # faster than comparing devices, and than `all`
        if tensor is not None and not tensor.is_cpu:
            break
    else:
        return
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        placement = " and ".join(f"{name} on {device}" for name, device in devices.items())
        raise ValueError(f"Expected one device, got {placement}: move them together with .to(device).")


def get_address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
