"""onnxruntime's sessions and execution providers. wigseg imports onnxruntime only through this module."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wigseg.errors import WigsegError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read on import.

import onnxruntime

PROVIDER_SUFFIX = "ExecutionProvider"
CPU_PROVIDER, CUDA_PROVIDER = f"CPU{PROVIDER_SUFFIX}", f"CUDA{PROVIDER_SUFFIX}"
_LOG_ERRORS_ONLY = 3

Provider = str | tuple[str, dict[str, Any]]  # A name, or a name and its options, as onnxruntime takes them.


class ProviderDevice(NamedTuple):
    """The counterpart of `torch.device`."""

    provider_name: str

    @property
    def type(self) -> str:
        return self.provider_name.removesuffix(PROVIDER_SUFFIX).lower()

    def __str__(self) -> str:
        return self.provider_name


def resolve_providers(device: object, providers: Sequence[Provider] | None) -> list[Provider] | None:
    """Return the requested providers under their full names, or None if there is no request.

    Args:
        device: A provider's name in any case, with or without 'ExecutionProvider', and optionally ':INDEX'.
    """
    if device is not None and providers is not None:
        raise WigsegError(f"Pass device={str(device)!r} or providers={providers!r}, not both")
    if device is not None:
        name, separator, index = str(device).partition(":")
        if separator and not index.isdecimal():
            raise WigsegError(f"device={str(device)!r} must have an integer after the colon")
        providers = [(name, {"device_id": index}) if index else name]
    if not providers:
        return None
    return [
        _find_provider(provider) if isinstance(provider, str) else (_find_provider(provider[0]), provider[1])
        for provider in ([providers] if isinstance(providers, str) else providers)
    ]


def _find_provider(name: str) -> str:
    available = onnxruntime.get_available_providers()
    for full_name in available:
        if name.lower() in (full_name.lower(), ProviderDevice(full_name).type):
            return full_name
    raise WigsegError(
        f"The installed onnxruntime has no execution provider {name!r}, only {', '.join(available)}. "
        "Other builds have more, such as onnxruntime-gpu for CUDA."
    )


class OnnxNetwork:
    """A loaded ONNX model. Threads can share one.

    Args:
        providers: From `resolve_providers`. None selects CUDA if that is usable, and otherwise the CPU.
    """

    def __init__(self, model: bytes, providers: Sequence[Provider] | None) -> None:
        options = create_session_options()
        # Each session has a thread pool, which would otherwise busy-wait while the next network runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = False  # It would allocate a second buffer for each input shape.
        defaults = [x for x in onnxruntime.get_available_providers() if x in (CUDA_PROVIDER, CPU_PROVIDER)]
        self._session = onnxruntime.InferenceSession(model, options, providers or defaults)
        # The session keeps a copy of the model only to fall back to the CPU after an error.
        self._session.disable_fallback()
        self._session._model_bytes = None
        active_providers = self._session.get_providers()
        for name in (provider if isinstance(provider, str) else provider[0] for provider in providers or ()):
            if name not in active_providers:  # onnxruntime only logs this.
                raise WigsegError(f"{name} failed to start. Check its options, its libraries and the driver.")
        self.device = ProviderDevice(active_providers[0])
        self._input_names = [value.name for value in self._session.get_inputs()]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Return the outputs. Tracing removes unused inputs, which are the last ones."""
        return self._session.run(None, dict(zip(self._input_names, inputs, strict=False)))


def create_session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS_ONLY
    thread_count = os.environ.get("OMP_NUM_THREADS", "")  # As for torch.
    options.intra_op_num_threads = int(thread_count) if thread_count.isdecimal() else 0
    return options
