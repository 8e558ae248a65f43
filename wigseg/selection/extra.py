"""The optional dependencies of the extra 'select'."""

from importlib.util import find_spec

from wigseg.errors import WigsegError


def find_missing_packages() -> list[str]:
    return [name for name in ("transformers", "open_clip") if find_spec(name) is None]


def require_select_extra(uses_torch: bool = True) -> None:
    """Raise unless prompts can run. `uses_torch` is false if the checkpoint is an ONNX file."""
    if not uses_torch:
        raise WigsegError(
            "Boxes, points, phrases and vocabularies need a torch model, and the checkpoint is an ONNX file. "
            "Use the checkpoint that it was exported from, or select the object with an input mask."
        )
    if missing := find_missing_packages():
        raise WigsegError(
            f"Boxes, points, phrases and vocabularies need {' and '.join(missing)}. "
            'In the wigseg directory, run: pip install ".[select]"'
        )
