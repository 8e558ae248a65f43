"""Top-level aliases for the arguments of the `SplitPhoto` transform, which is nested deep in a config.

One precedence rule applies: the command line overrides the config files, and within either,
the transform's argument overrides the alias.
"""

from collections.abc import Iterator
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log

from wigseg.errors import WigsegError

CONFIG_ALIASES = {"crop_size": "crop_size", "crops_per_photo": "crops"}  # Alias -> argument.


def find_split_transforms(node: Any) -> Iterator[dict]:
    """Yield the config of each `SplitPhoto` transform within a dataloader config."""
    if isinstance(node, dict) and node.get("type") == "SplitPhoto":
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from find_split_transforms(child)


def clear_aliased_arguments(config: Config, overrides: dict) -> None:
    """Remove the transform arguments whose aliases are in `overrides`. Call it before applying those."""
    transforms = list(find_split_transforms(config.get("train_dataloader")))
    for alias in CONFIG_ALIASES.keys() & overrides.keys():
        if not transforms:
            raise WigsegError(f"{alias}={overrides[alias]}: the training pipeline has no SplitPhoto")
        for transform in transforms:
            transform.pop(CONFIG_ALIASES[alias], None)


def fill_split_transforms(dataloader: dict, config: Config, model: Any) -> None:
    """Set each `SplitPhoto` transform's `view_size` from `model`, and its unset arguments from aliases."""
    for transform in find_split_transforms(dataloader):
        transform["view_size"] = model.view_size
        for alias, argument in CONFIG_ALIASES.items():
            if alias in config and (value := transform.setdefault(argument, config[alias])) != config[alias]:
                print_log(f"SplitPhoto.{argument}={value} overrides {alias}={config[alias]}", "current")
