"""Reading a config file and its bases. `_base_ = "wigseg::NAME"` names an included config."""

from functools import cache
from pathlib import Path
from unittest.mock import patch

from mmengine.config import Config

from wigseg.config_files import find_included_config
from wigseg.errors import WigsegError

INCLUDED_BASE_PREFIX = "wigseg::"
_resolve_mmengine_base = cache(Config._get_cfg_path)  # Each call for `mmseg::NAME` takes half a second.


def _resolve_base(base: str, child_path: str) -> tuple[str, str | None]:
    """Return the base config's path and registry scope."""
    if base.startswith(INCLUDED_BASE_PREFIX):
        return str(find_included_config(base.removeprefix(INCLUDED_BASE_PREFIX))), None
    return _resolve_mmengine_base(base, child_path)


def read_config(path: Path) -> Config:
    """Return the config merged over its bases, without importing its `custom_imports`."""
    try:
        # mmengine accepts only OpenMMLab's packages before the `::`.
        with patch.object(Config, "_get_cfg_path", _resolve_base):
            return Config.fromfile(path, import_custom_modules=False)
    except SyntaxError as error:
        raise WigsegError(
            f"{path}: it or a base config is not valid Python: {error.msg}, line {error.lineno}"
        ) from error
    except UnicodeDecodeError as error:
        raise WigsegError(f"{path}: it or a base config is not saved as UTF-8") from error


def list_config_files(path: Path) -> list[Path]:
    """Return `path` and all its base configs, each before its bases."""
    base_paths = [Path(_resolve_base(base, str(path))[0]) for base in Config._get_base_files(str(path))]
    return [path, *(file for base in base_paths for file in list_config_files(base))]
