"""Loading an mmengine config from a name or path and command-line overrides."""

import os
from pathlib import Path

from mmengine.config import Config
from mmseg.registry import MODELS

from wigseg.checkpoints.formats import extract_inference_model, read_checkpoint
from wigseg.config_files import find_config
from wigseg.engine.config.aliases import clear_aliased_arguments
from wigseg.engine.config.inheritance import list_config_files, read_config
from wigseg.engine.config.overrides import apply_overrides, validate_config_keys
from wigseg.engine.loaders import find_leaf_datasets
from wigseg.engine.registry import is_subclass_config
from wigseg.errors import WigsegError
from wigseg.models import GraftingSegmentor
from wigseg.user_modules import import_modules

DATALOADER_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader")


def load_config(
    name: str,
    overrides: dict | None = None,
    data: str | None = None,
    work_dir: str | None = None,
    launcher: str = "none",
) -> Config:
    """Read a config, apply the overrides and import its `custom_imports`.

    Args:
        name: A file, or an included config.
        overrides: Values by dotted key, as `--cfg-options` takes them.
        data: As `--data`, the directory that contains the datasets.
    """
    path = find_config(name)
    config = read_config(path)
    if "model" not in config:
        raise WigsegError(f"{path}: defines no model")
    overrides = dict(overrides or {})
    validate_config_keys(config, overrides)
    if source := overrides.pop("context_from", config.pop("context_from", None)):
        _copy_context_branch(config, source)
    clear_aliased_arguments(config, overrides)
    apply_overrides(config, overrides)
    _import_custom_modules(path, **config.get("custom_imports") or {})
    config.work_dir = work_dir or config.get("work_dir") or f"work_dirs/{path.stem}"
    # Without a launcher, torchrun's processes would each train independently, in the same work_dir.
    config.launcher = "pytorch" if launcher == "none" and "TORCHELASTIC_RUN_ID" in os.environ else launcher
    for dataloader_key in DATALOADER_KEYS if data else ():
        for dataset in find_leaf_datasets(config.get(dataloader_key) or {}):
            dataset["data_root"] = data
    return config


def _copy_context_branch(config: Config, source: str) -> None:
    """Copy a checkpoint's context branch: its config now, and its weights when training starts."""
    model_config = extract_inference_model(read_checkpoint(source), source)[0]
    config.model.update(view_size=model_config["view_size"])
    for name in ("context", "context_head"):
        config.model[name] = model_config.get(name)
    config.model["init_cfg"] = {"type": "Pretrained", "checkpoint": source}


def _import_custom_modules(
    path: Path, imports: str | list[str] | None = None, allow_failed_imports: bool = False
) -> None:
    search_paths = [file.parent for file in list_config_files(path)]
    for name in [imports] if isinstance(imports, str) else imports or []:
        try:
            import_modules([name], search_paths)
        except (WigsegError, ImportError) as error:
            if not allow_failed_imports:
                raise
            print(f"Continuing without {name}: {error}")


def is_saliency_config(config: Config) -> bool:
    """Return whether the model is a `GraftingSegmentor` or a subclass, rather than an mmseg model."""
    return is_subclass_config(config.model, MODELS, GraftingSegmentor)
