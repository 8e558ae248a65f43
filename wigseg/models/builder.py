"""Builds a submodule from its config."""

import inspect
from typing import Any

from mmseg.registry import MODELS

from wigseg.errors import WigsegError


def build_module(config: dict | None, default_type: type | None, **derived_kwargs: Any) -> Any:
    """Instantiate the registered class that `config` names in `type`, or else `default_type`.

    Args:
        derived_kwargs: The arguments that other modules determine. `config` cannot set them.
    """
    kwargs = dict(config or {})
    module_type = kwargs.pop("type", default_type)
    cls = MODELS.get(module_type) if isinstance(module_type, str) else module_type
    if cls is None:
        raise WigsegError(
            f"The type {module_type!r} is not registered. "
            "Name its module in the config's custom_imports, or with --import."
        )
    if conflicts := derived_kwargs.keys() & kwargs.keys():
        raise WigsegError(f"{cls.__name__}: {', '.join(sorted(conflicts))} cannot be set in the config")
    try:
        inspect.signature(cls).bind(**derived_kwargs, **kwargs)
    except TypeError as error:
        hint = f" It always receives {', '.join(derived_kwargs)}." if derived_kwargs else ""
        raise WigsegError(f"{cls.__name__} cannot be built: {error}.{hint}") from error
    return cls(**derived_kwargs, **kwargs)
