"""Looking up the `type` of a config in a registry."""

from mmengine.registry import Registry

from wigseg.errors import WigsegError


def make_unregistered_error(type_name: str) -> WigsegError:
    return WigsegError(
        f"The config has type={type_name!r}, which is not registered. If it is custom, add --import MODULE."
    )


def is_subclass_config(config: dict, registry: Registry, base_class: type) -> bool:
    """Return whether `config["type"]` is `base_class` or a subclass."""
    config_class = registry.get(config["type"]) if isinstance(config["type"], str) else config["type"]
    if config_class is None:
        raise make_unregistered_error(config["type"])
    return isinstance(config_class, type) and issubclass(config_class, base_class)
