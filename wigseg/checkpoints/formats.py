"""Reading and writing checkpoints and weights files. No code in them is executed.

A checkpoint is a dictionary with `state_dict` and `meta`; docs/training.md lists the format.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

import safetensors
import safetensors.torch
import torch
from mmseg.registry import MODELS
from torch import Tensor, nn

from wigseg.checkpoints.model_names import INCLUDED_MODELS, WEIGHTS_DIRECTORY
from wigseg.checkpoints.pgnet_authors import convert_authors_pgnet, is_authors_pgnet
from wigseg.errors import WigsegError
from wigseg.io.files import StrPath
from wigseg.io.provenance import Provenance, compute_hash
from wigseg.io.results import write_verbatim_result

FORMAT_VERSION = 1
DOWNLOAD_TIMEOUT_SECONDS = 60  # For each socket operation, not for the whole download.
MATTING_WEIGHTS_PATH = WEIGHTS_DIRECTORY / "matting.safetensors"
# The class attributes that mark a module's role.
SEGMENTOR_ROLE, MATTING_ROLE = "is_saliency_segmentor", "is_matting_network"
# These locate a run's initial weights and files; they do not describe the trained model.
_RUN_ONLY_KEYS = {"init_cfg", "pretrained", "checkpoint_path", "folder", "cache_dir", "_scope_"}


def read_checkpoint(source: StrPath) -> dict[str, Any]:
    """Read a `.pth` or `.safetensors` file, an http(s) URL or the `wigseg://` URL of an included model."""
    name = str(dict(INCLUDED_MODELS.values()).get(str(source), source))
    with _resolve_local_path(name) as path:
        checkpoint = _read_file(path, name)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        checkpoint = {"state_dict": checkpoint}
    if not all(isinstance(checkpoint.get(key, {}), dict) for key in ("state_dict", "meta")):
        raise WigsegError(f"{name}: not a checkpoint; state_dict and meta must be dictionaries")
    version = checkpoint.setdefault("meta", {}).get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise WigsegError(
            f"{name}: format_version is {version}, and this wigseg reads {FORMAT_VERSION}. Upgrade wigseg."
        )
    checkpoint["state_dict"] = {
        str(key).removeprefix("module."): value for key, value in checkpoint["state_dict"].items()
    }
    if is_authors_pgnet(checkpoint["state_dict"]):
        checkpoint["state_dict"] = convert_authors_pgnet(checkpoint["state_dict"])
        checkpoint["meta"]["model"] = {"type": "PGNet"}
    return checkpoint


@contextmanager
def _resolve_local_path(name: str) -> Iterator[Path]:
    if "://" not in name:
        if not Path(name).expanduser().is_file():
            raise WigsegError(f"{name}: no such checkpoint file")
        yield Path(name).expanduser()
        return
    if not name.startswith(("http://", "https://")):  # mmengine's loaders unpickle without restrictions.
        urls = ", ".join(model.url for model in INCLUDED_MODELS.values())
        raise WigsegError(f"{name}: a checkpoint must be a file, an http(s) URL or one of {urls}")
    # The download is not cached, since the content of a URL such as `best.pth` can change.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory, "checkpoint" + Path(urlsplit(name).path).suffix)
        try:
            with urlopen(name, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response, path.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, ValueError, HTTPException) as error:
            raise WigsegError(f"{name}: cannot be downloaded ({error})") from error
        yield path


def _read_file(path: Path, name: str) -> Any:
    try:
        if path.suffix != ".safetensors":
            return torch.load(path, map_location="cpu", weights_only=True)
        with safetensors.safe_open(path, "pt") as file:
            meta = json.loads((file.metadata() or {}).get("wigseg", "{}"))
        return {"meta": meta, "state_dict": safetensors.torch.load_file(path)}
    except MemoryError:
        raise
    except Exception as error:  # A corrupt pickle can raise anything.
        if global_match := re.search(r"GLOBAL (\S+)", str(error)):
            raise WigsegError(f"{name}: rejected, because loading it would run {global_match[1]}") from error
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise WigsegError(f"{name}: not a checkpoint, or truncated ({cause})") from error


def read_weights(source: StrPath, prefix: str | None = None) -> dict[str, Tensor]:
    """Return a checkpoint's state dict, or that of its submodule `prefix`."""
    state_dict = read_checkpoint(source)["state_dict"]
    key_prefix = prefix.rstrip(".") + "." if prefix else ""
    return {
        key.removeprefix(key_prefix): value for key, value in state_dict.items() if key.startswith(key_prefix)
    }


def load_weights(model: nn.Module, state_dict: dict[str, Tensor], source: StrPath) -> None:
    """Load `state_dict` strictly; any mismatch raises a `WigsegError` that names `source`."""
    try:
        missing, unexpected = model.load_state_dict(state_dict, strict=False)
    except RuntimeError as error:
        first_error = " ".join(str(error).splitlines()[1:2]).strip()
        raise WigsegError(f"{source}: does not match this model: {first_error}") from error
    mismatches = [
        f"{len(keys)} weights are {label}, such as {keys[0]}"
        for label, keys in (("missing", missing), ("unexpected", unexpected))
        if keys
    ]
    if mismatches:
        raise WigsegError(f"{source}: does not match this model: {'; '.join(mismatches)}")


def to_portable_config(config: Any) -> Any:
    """Return a model config as built-in types, without the keys that are specific to a training run."""
    if isinstance(config, dict):
        return {key: to_portable_config(value) for key, value in config.items() if key not in _RUN_ONLY_KEYS}
    if isinstance(config, list | tuple):
        return [to_portable_config(value) for value in config]
    if isinstance(config, type):
        return config.__name__
    return config


def _get_registered_class(type_name: Any, source: StrPath) -> type:
    # A registry would import and call any dotted name that it does not know.
    module_class = (MODELS.parent.module_dict | MODELS.module_dict).get(str(type_name).removeprefix("mmseg."))
    if module_class is None:
        raise WigsegError(
            f"{source}: has the module type {type_name!r}, which is not registered. "
            "If you trust its module, import it first, or name it with --import."
        )
    return module_class


def _validate_module_types(value: Any, source: StrPath) -> None:
    if isinstance(value, dict) and "type" in value:
        _get_registered_class(value["type"], source)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _validate_module_types(item, source)


def extract_inference_model(
    checkpoint: dict[str, Any], source: StrPath, roles: Sequence[str] = (SEGMENTOR_ROLE,)
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the validated model config and the state dict, both without the losses."""
    model_config = to_portable_config(checkpoint["meta"].get("model"))
    has_type = isinstance(model_config, dict) and "type" in model_config
    if not (
        has_type
        and any(getattr(_get_registered_class(model_config["type"], source), role, False) for role in roles)
    ):
        raise WigsegError(f"{source}: not a saliency model trained by wigseg")
    if model_config.pop("losses", None) is not None:
        train_cfg = model_config.get("train_cfg") or {}
        model_config["train_cfg"] = {
            key: value for key, value in train_cfg.items() if not key.endswith("_weight")
        }
    _validate_module_types(model_config, source)
    weights = checkpoint["state_dict"]
    return model_config, {key: value for key, value in weights.items() if not key.startswith("objective.")}


def hash_weights(weights: Mapping[str, Tensor], prefix: str = "") -> str:
    """Return the SHA-256 digest of `prefix` and the tensors' bytes."""
    digest = hashlib.sha256(prefix.encode())
    for tensor in weights.values():
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


def write_weights(source: StrPath, path: StrPath, overwrite: bool = False) -> None:
    """Write a checkpoint's model, without training state, as float16 safetensors.

    Args:
        overwrite: Also replace an export of other weights.
    """
    model_config, weights = extract_inference_model(
        read_checkpoint(source), source, (SEGMENTOR_ROLE, MATTING_ROLE)
    )
    meta = {"format_version": FORMAT_VERSION, "model": model_config}
    tensors = {key: _cast_to_float16(value).contiguous() for key, value in weights.items()}
    content = safetensors.torch.save(tensors, {"wigseg": json.dumps(meta)})
    write_verbatim_result(path, content, Provenance(compute_hash(content), "weights"), overwrite)


def _cast_to_float16(tensor: Tensor) -> Tensor:
    # 1-D tensors are small, and their variances can overflow float16.
    return tensor.half() if tensor.is_floating_point() and tensor.ndim > 1 else tensor
