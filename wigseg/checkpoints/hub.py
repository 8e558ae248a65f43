"""Pretrained networks, from a local directory or the Hugging Face hub. This module imports no torch."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from wigseg.errors import WigsegError
from wigseg.io.files import StrPath, atomic_write

DIRECTORY_VARIABLE = "WIGSEG_ENCODER_DIR"
TIMM_WEIGHTS_FILE = "model.safetensors"
MAX_TIMEOUT_SECONDS = 24 * 60 * 60
RESNET_NAME = "resnet18.tv_in1k"
# The commits of the timm models that the included configs were trained with. Other models use `main`.
REVISIONS = {
    "vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
    "convnext_pico.d1_in1k": "0d879cb0cfd9b851a13f007d3ed170dd049f1476",
    "convnext_tiny.fb_in22k_ft_in1k": "bc48a87f119bae1b06418f5340bfa97ef75d4609",
    RESNET_NAME: "bbd144b3e5565108aad885f145491d11bc6ce807",
    "swin_tiny_patch4_window7_224.ms_in1k": "4cc3a7275b50b53a7bec45f32c236ebe64227cff",
}


class HubSource(NamedTuple):
    """The files of one network in a hub repository."""

    repository: str
    revision: str
    files: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.repository.partition("/")[2]

    @property
    def url(self) -> str:
        return f"https://huggingface.co/{self.repository}/tree/{self.revision}"


SAM = HubSource(
    "facebook/sam2.1-hiera-tiny",
    "de431c4043854a71d8101e17995dfe596bf101a5",
    ("config.json", "model.safetensors"),
)
DETECTOR = HubSource(
    "google/owlvit-base-patch32",
    "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    ("config.json", "model.safetensors", "vocab.json", "merges.txt"),
)
CLIP = HubSource(
    "timm/vit_base_patch16_clip_224.openai",
    "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
    ("open_clip_config.json", "open_clip_model.safetensors"),
)


def get_timm_source(name: str) -> HubSource:
    return HubSource(f"timm/{name}", REVISIONS.get(name, "main"), (TIMM_WEIGHTS_FILE,))


def find_external_backbones(model_config: dict) -> dict[str, dict]:
    """Return the configs of the backbones whose weights a checkpoint omits, by their timm name."""
    backbones = [(model_config.get(branch) or {}).get("backbone", {}) for branch in ("context", "cnn")]
    return {
        backbone.get("name", RESNET_NAME): backbone
        for backbone in backbones
        if backbone.get("external") or backbone.get("type") in ("FrozenEncoder", "AdaptedEncoder")
    }


def resolve_timm_weights(name: str, encoder_dir: StrPath | None) -> Path:
    """Return the weights file of the timm model `name`."""
    return resolve_model_directory(get_timm_source(name), encoder_dir) / TIMM_WEIGHTS_FILE


def resolve_model_directory(source: HubSource, encoder_dir: StrPath | None = None) -> Path:
    """Return the directory with `source.files`: in `encoder_dir` or $WIGSEG_ENCODER_DIR, else the cache."""
    if not (root := _get_local_root(encoder_dir)):
        return download_model(source)
    subdirectory = root / source.name
    # A single-file network needs no subdirectory.
    for directory in [subdirectory, root] if len(source.files) == 1 else [subdirectory]:
        if all((directory / file).is_file() for file in source.files):
            return directory
    raise WigsegError(f"{subdirectory}: must hold {', '.join(source.files)} from {source.url}")


def download_model(source: HubSource, encoder_dir: StrPath | None = None) -> Path:
    """Download the missing `source.files` to where `resolve_model_directory` finds them.

    Existing files are kept, and cause no network request. Returns their directory.
    """
    if not (root := _get_local_root(encoder_dir)):
        cached_paths = [_download_file(source, file) for file in source.files]
        return cached_paths[0].parent
    for file in source.files:
        if not os.path.lexists(target_path := root / source.name / file):
            with _download_file(source, file).open("rb") as cached_file, atomic_write(target_path) as target:
                shutil.copyfileobj(cached_file, target)
    return root / source.name


def _get_local_root(encoder_dir: StrPath | None) -> Path | None:
    root = encoder_dir or os.environ.get(DIRECTORY_VARIABLE)
    return Path(root) if root else None


def _download_file(source: HubSource, file: str) -> Path:
    cached_path = huggingface_hub.try_to_load_from_cache(source.repository, file, revision=source.revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    _clamp_timeouts()
    verbosity = huggingface_hub.logging.get_verbosity()
    # The client logs each retry, and the hub's advice to sign in, as warnings.
    if verbosity == huggingface_hub.logging.WARNING:
        huggingface_hub.logging.set_verbosity_error()
    try:
        return Path(huggingface_hub.hf_hub_download(source.repository, file, revision=source.revision))
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        raise WigsegError(
            f"Cannot download {file} of {source.repository}: {_describe_cause(error)}\n"
            f"To work offline, put {', '.join(source.files)} from {source.url} in DIR/{source.name}, "
            f"and set {DIRECTORY_VARIABLE}=DIR."
        ) from error
    finally:
        huggingface_hub.logging.set_verbosity(verbosity)


def _clamp_timeouts() -> None:
    """The client passes these variables to epoll, which raises OverflowError above 2³¹ milliseconds."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        timeout = getattr(huggingface_hub.constants, name)
        setattr(huggingface_hub.constants, name, min(timeout, MAX_TIMEOUT_SECONDS))


def _describe_cause(error: BaseException) -> str:
    # This wrapper's text blames the connection for every cause.
    if isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
