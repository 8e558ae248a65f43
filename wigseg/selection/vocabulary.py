"""A trained GIPCOL vocabulary and its file, which is safetensors with JSON metadata and runs no code."""

import difflib
import json
from dataclasses import dataclass
from functools import cached_property
from itertools import product, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from scipy.special import softmax

from wigseg.errors import WigsegError
from wigseg.io.files import StrPath
from wigseg.io.provenance import Provenance, compute_hash
from wigseg.io.results import write_verbatim_result
from wigseg.selection.labels import AttributeObjectPair, normalize_text

FORMAT_VERSION = 1
_METADATA_KEY = "wigseg-vocabulary"
_ARRAY_NAMES = ("vectors", "seen", "centres")
_METADATA_TYPES: dict[str, type] = {"attributes": list, "objects": list, "photos": list, "clip": str}
_METADATA_TYPES |= {"temperature": float, "least_likeness": float, "bias": float}


class Description(NamedTuple):
    """An object's most probable pair."""

    attribute: str
    object: str
    probability: float  # Among the vocabulary's pairs.


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A CLIP embedding for every combination of A attributes and O objects. Field names are file keys."""

    attributes: list[str]
    objects: list[str]
    vectors: np.ndarray  # (A, O, D)
    seen: np.ndarray  # bool (A, O): the pairs that had training examples.
    centres: np.ndarray  # (O, D): the unit centroid of each object's examples.
    least_likeness: float  # The minimum cosine similarity to a centroid, which nearly every example reaches.
    photos: list[str]  # The hashes of the training images, which a test excludes.
    clip: str  # The hash of the CLIP weights.
    temperature: float
    bias: float = 0.0  # Added to the similarity of unseen pairs, which training has lowered.

    def has_pair(self, pair: AttributeObjectPair) -> bool:
        return pair.attribute in self.attributes and pair.object in self.objects

    def get_index(self, pair: AttributeObjectPair) -> tuple[int, int]:
        return self.attributes.index(pair.attribute), self.objects.index(pair.object)

    def _compute_probabilities(self, embedding: np.ndarray) -> np.ndarray:
        """An object's unit vector (D,) -> (A, O)."""
        return softmax((self.vectors @ embedding + self.bias * ~self.seen) / self.temperature)

    def compute_match_probability(self, embedding: np.ndarray, pair: AttributeObjectPair) -> float:
        """The probability of `pair.object`, or 0 unless `pair.attribute` is empty or the most probable."""
        probabilities = self._compute_probabilities(embedding)[:, self.objects.index(pair.object)]
        best_attribute = self.attributes[probabilities.argmax()]
        return float(probabilities.sum()) if pair.attribute in ("", best_attribute) else 0

    def is_near_centroid(self, embedding: np.ndarray, object_name: str) -> bool:
        """An outlier test, which is needed because the softmax assigns any input to some object."""
        return bool(self.centres[self.objects.index(object_name)] @ embedding >= self.least_likeness)

    def describe(self, embedding: np.ndarray) -> Description:
        probabilities = self._compute_probabilities(embedding)
        row, column = np.unravel_index(probabilities.argmax(), probabilities.shape)
        return Description(self.attributes[row], self.objects[column], round(float(probabilities.max()), 4))

    @cached_property
    def _pairs_by_phrase(self) -> dict[str, AttributeObjectPair]:
        pairs = starmap(AttributeObjectPair, product([*self.attributes, ""], self.objects))
        # A stored label can have invisible characters. The sort gives its clean spelling precedence.
        return {normalize_text(str(pair)): pair for pair in sorted(pairs, key=lambda pair: -len(str(pair)))}

    def parse_phrase(self, phrase: str) -> AttributeObjectPair:
        """`phrase` is 'ATTRIBUTE OBJECT', or 'OBJECT', whose attribute is then ''."""
        if pair := self._pairs_by_phrase.get(normalize_text(phrase)):
            return pair
        closest = difflib.get_close_matches(normalize_text(phrase), self._pairs_by_phrase, 3, 0)
        raise WigsegError(
            f"The vocabulary has no {phrase!r:.80}. A phrase is one of its objects, with or without one of "
            f"its attributes before it. The closest are {', '.join(map(repr, closest))}."
        )

    def validate_clip_hash(self, weights_hash: str) -> None:
        if weights_hash != self.clip:
            raise WigsegError(
                f"The vocabulary was trained with other CLIP weights (hash {self.clip:.8}, not "
                f"{weights_hash:.8}). Train it again."
            )

    def save(self, path: StrPath) -> None:
        metadata = {"format_version": FORMAT_VERSION} | {
            name: getattr(self, name) for name in _METADATA_TYPES
        }
        arrays = {name: getattr(self, name) for name in _ARRAY_NAMES}
        content = safetensors.numpy.save(arrays, {_METADATA_KEY: json.dumps(metadata)})
        write_verbatim_result(path, content, Provenance(compute_hash(content), "vocabulary"))

    @classmethod
    def load(cls, path: StrPath) -> Vocabulary:
        if not Path(path).expanduser().is_file():
            raise WigsegError(f"{path}: no such vocabulary file")
        corrupt_error = WigsegError(f"{path}: corrupt, or not a vocabulary from `wigseg train gipcol`")
        try:
            with safetensors.safe_open(Path(path).expanduser(), "np") as file:
                metadata = json.loads((file.metadata() or {})[_METADATA_KEY])
                version = metadata["format_version"]
                if version == FORMAT_VERSION:
                    arrays = {name: file.get_tensor(name) for name in _ARRAY_NAMES}
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise corrupt_error from error
        if version != FORMAT_VERSION:
            raise WigsegError(
                f"{path}: has format {version}, and this wigseg reads {FORMAT_VERSION}. Upgrade wigseg."
            )
        if not _is_valid(metadata, **arrays):
            raise corrupt_error
        return cls(**arrays, **{name: metadata[name] for name in _METADATA_TYPES})


def _is_valid(metadata: dict[str, Any], vectors: np.ndarray, seen: np.ndarray, centres: np.ndarray) -> bool:
    return (
        all(isinstance(metadata.get(name), value_type) for name, value_type in _METADATA_TYPES.items())
        and all(
            isinstance(text, str) for key in ("attributes", "objects", "photos") for text in metadata[key]
        )
        and vectors.shape[:-1] == seen.shape == (len(metadata["attributes"]), len(metadata["objects"]))
        and centres.shape == vectors.shape[1:]
        and seen.dtype == bool
        and bool(seen.any() and np.isfinite(vectors).all() and np.isfinite(metadata["bias"]))
        and metadata["temperature"] > 0
    )
