"""Pretrained weights that stay in their published file, so that no checkpoint redistributes them."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from wigseg.checkpoints.hub import get_timm_source, resolve_timm_weights
from wigseg.errors import WigsegError


class ExternalWeightsModule(nn.Module):
    """Its state dict has the SHA-256 of the weights file in place of those weights, and loading checks it."""

    sha256: Tensor

    def register_external_weights(self, name: str, directory: str | None, children: tuple[str, ...]) -> None:
        """Locate the file of the timm model `name`. The caller loads `self.path` into `children`."""
        self.name, self.path = name, resolve_timm_weights(name, directory)
        self._external_children = children
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        self.register_buffer("sha256", torch.tensor(list(digest), dtype=torch.uint8))
        self.register_state_dict_post_hook(ExternalWeightsModule._remove_external_weights)
        self.register_load_state_dict_pre_hook(ExternalWeightsModule._insert_external_weights)

    def make_invalid_file_error(self) -> WigsegError:
        return WigsegError(
            f"{self.path}: truncated, or not the weights of {self.name}. In an encoder directory, the file "
            f"of {get_timm_source(self.name).url} belongs in the subdirectory {self.name}."
        )

    def _remove_external_weights(self, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
        prefixes = tuple(f"{prefix}{child}." for child in self._external_children)
        for key in [key for key in state if key.startswith(prefixes)]:
            del state[key]

    def _insert_external_weights(self, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
        # A checkpoint that has the weights themselves has no hash.
        if not torch.equal(state.setdefault(prefix + "sha256", self.sha256).cpu(), self.sha256.cpu()):
            raise WigsegError(
                f"{self.path}: not the encoder that this model was trained with (its SHA-256 differs). "
                f"Download it from {get_timm_source(self.name).url}."
            )
        for child in self._external_children:
            for key, weight in self.get_submodule(child).state_dict(prefix=f"{prefix}{child}.").items():
                state.setdefault(key, weight)
