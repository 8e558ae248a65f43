"""mmengine's local visualization backend, with overwrite protection."""

from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.visualization.vis_backend import LocalVisBackend, force_init_env
from mmseg.registry import VISBACKENDS

from wigseg.io.encoders import encode_png
from wigseg.io.provenance import Provenance
from wigseg.io.results import write_result, write_verbatim_result


@VISBACKENDS.register_module()
class GuardedLocalVisBackend(LocalVisBackend):
    """For `--show-dir` with mmseg's models. It overwrites its earlier results, but no user file."""

    @force_init_env
    def add_config(self, config: Config, **kwargs: Any) -> None:
        write_verbatim_result(self._config_save_file, config.pretty_text, Provenance("run", "config"))

    @force_init_env
    def add_image(self, name: str, image: np.ndarray, step: int = 0, **kwargs: Any) -> None:
        path = Path(self._img_save_dir, f"{name}_{step}.png")
        write_result(path, encode_png(image), Provenance("run", "visualization"))
