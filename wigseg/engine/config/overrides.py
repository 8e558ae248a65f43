"""`--cfg-options`: addressing list items by type, and rejecting keys that have no effect."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.config import Config

from wigseg.engine.config.aliases import CONFIG_ALIASES
from wigseg.engine.registry import make_unregistered_error
from wigseg.errors import WigsegError

# The keys that mmengine, mmseg's scripts and wigseg read. Any other top-level name is a variable.
TOP_LEVEL_KEYS = {
    *CONFIG_ALIASES,
    *("context_from", "cache_gigabytes"),
    *(f"{stage}_{suffix}" for stage in ("train", "val", "test") for suffix in ("cfg", "dataloader")),
    *("model", "val_evaluator", "test_evaluator", "optim_wrapper", "param_scheduler", "auto_scale_lr"),
    *("work_dir", "load_from", "resume", "launcher", "randomness", "experiment_name", "env_cfg"),
    *("default_hooks", "custom_hooks", "custom_imports", "default_scope", "runner_type"),
    *("visualizer", "log_level", "log_name", "log_processor", "tta_model", "tta_pipeline"),
    *("compile", "sync_bn", "model_wrapper_cfg", "find_unused_parameters", "data_preprocessor"),
    *("activation_checkpointing", "efficient_conv_bn_eval"),
}


def _format_suggestion(name: str, choices: Any, cutoff: float = 0.6) -> str:
    matches = difflib.get_close_matches(name, sorted(choices), 1, cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def validate_config_keys(config: Config, overrides: dict) -> None:
    """Reject top-level overrides that nothing reads, and misspelled aliases in the config files."""
    imports = str((config.get("custom_imports") or {}).get("imports", ""))
    # Custom modules may read any top-level name.
    has_custom_imports = re.search(r"(?<![\w.])(?!wigseg\b)\w", imports)
    for name in {key.partition(".")[0] for key in overrides} - TOP_LEVEL_KEYS:
        if name not in config:
            raise WigsegError(f"The config has no setting {name}.{_format_suggestion(name, TOP_LEVEL_KEYS)}")
        if not has_custom_imports:
            raise WigsegError(
                f"{name} is only a variable of the config file, and changing it afterwards has no effect. "
                "Change the setting that uses it, such as train_dataloader.dataset.sets."
            )
    for name in config.keys() - TOP_LEVEL_KEYS:
        is_unused = len(re.findall(rf"\b{re.escape(name)}\b", config.text)) == 1
        if is_unused and (suggestion := _format_suggestion(name, CONFIG_ALIASES, 0.8)):
            raise WigsegError(f"{config.filename}: sets {name}, which nothing reads.{suggestion}")


def apply_overrides(config: Config, overrides: dict) -> None:
    """Set each dotted key to its value. The value None removes a list item."""
    # One variable of the file may be referenced from several keys, and an override applies to one of them.
    for name in {key.partition(".")[0] for key in overrides} & config.keys():
        config[name] = _copy_tree(config[name])
    removed = []
    for key, value in sorted(overrides.items(), key=lambda override: not override[0].endswith("._delete_")):
        container, path = _resolve_key(config, key)
        if isinstance(container, list) and value is None:
            removed.append((container, container[path[-1]]))
        elif path[-1] == "_delete_" and value:
            container.clear()
        else:
            container[path[-1]] = value
    for container, item in removed:  # Last, so that every index refers to the list in the file.
        container[:] = [other for other in container if other is not item]


def _copy_tree(node: Any) -> Any:
    if isinstance(node, dict):
        return {name: _copy_tree(child) for name, child in node.items()}
    return [_copy_tree(child) for child in node] if isinstance(node, list) else node


def _resolve_key(config: Config, key: str) -> tuple[Any, list[Any]]:
    """Return the dict or list that contains the dotted `key`, and the keys and indices along its path."""
    container: Any = config
    path: list[Any] = []
    for name in key.split("."):
        if path:
            if not isinstance(container, list) and container.get(path[-1]) is None:
                container[path[-1]] = {}
            container = container[path[-1]]
            if not isinstance(container, dict | list):
                raise WigsegError(f"{key}: {path[-1]} is {container!r}, which is neither a dict nor a list")
        if not isinstance(container, list) and path and name[:1].isupper() and not container:
            raise WigsegError(f"{key}: the config has no list {path[-1]} to find {name} in")
        path.append(_find_list_index(container, name, key) if isinstance(container, list) else name)
    return container, path


def _find_list_index(items: list, name: str, key: str) -> int:
    types = [str(item.get("type") if isinstance(item, dict) else item) for item in items]
    indices = [index for index, type_name in enumerate(types) if type_name == name]
    if name.isdigit() and int(name) < len(items):
        return int(name)
    if len(indices) == 1:
        return indices[0]
    listing = ", ".join(f"{index} {type_name}" for index, type_name in enumerate(types))
    cause = f"{name} occurs {len(indices)} times, so use its index" if indices else f"there is no {name}"
    raise WigsegError(f"{key}: {cause}. The list contains {listing}.")


@contextmanager
def translate_build_errors(config: Config) -> Iterator[None]:
    """Convert the errors for an unknown argument or `type` in `config` to `WigsegError`."""
    try:
        yield
    except (TypeError, KeyError) as error:
        message = str(error)
        argument_match = re.search(
            r"(\w+)(?:\.__init__)?\(\) got an unexpected keyword argument '(\w+)'", message
        )
        if argument_match and f"'{argument_match[2]}':" in str(config.to_dict()):
            raise WigsegError(
                f"The config sets {argument_match[2]}, which {argument_match[1]} does not have"
            ) from error
        if type_match := re.search(r"(\S+) is not in the \S+ registry", message.strip("'\"")):
            raise make_unregistered_error(type_match[1]) from error
        raise
