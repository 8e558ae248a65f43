"""Device selection, and copies between the host and a device."""

import numpy as np
import torch
from torch import Tensor

from wigseg.errors import WigsegError

HOST_DEVICE_TYPES = {"cpu"}  # Tests empty it, to run the GPU's code on the CPU.


def resolve_device(name: str | torch.device | None = None) -> torch.device:
    """The device `name`, checked by an allocation. By default it is a GPU if there is one."""
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise WigsegError(f"device='{name}' cannot be used: {str(error).splitlines()[0]}") from error


def is_accelerator(device: torch.device) -> bool:
    """Whether operator launches, synchronization and new shapes cost more on `device` than arithmetic."""
    return device.type not in HOST_DEVICE_TYPES


def copy_to_device(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """On CUDA the copy is from pinned memory, and so does not wait for the queued kernels."""
    tensor = torch.as_tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def copy_to_host(tensor: Tensor) -> np.ndarray:
    """Waits for the device's queued kernels."""
    return tensor.detach().cpu().numpy()
