"""The directory and file names of a run's checkpoints."""

import re
from dataclasses import dataclass
from pathlib import Path

from wigseg.errors import WigsegError

BEST_FILENAME = "best.pth"


@dataclass
class CheckpointDirectory:
    """`template` is a periodic checkpoint's name, with a field for its step, such as 'epoch_{}.pth'."""

    path: Path
    template: str = "epoch_{}.pth"

    def get_step_path(self, step: int) -> Path:
        return self.path / self.template.format(step)

    def list_periodic_paths(self) -> list[Path]:
        """Return the periodic checkpoints, oldest first. They are written atomically, so none is partial."""
        template_pattern = r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", self.template, maxsplit=1)))
        pattern = rf"(?:epoch|iter)_(\d+)\.pth|{template_pattern}"
        matches = {path: re.fullmatch(pattern, path.name) for path in self.path.glob("*")}
        steps = [(int(match[1] or match[2]), path) for path, match in matches.items() if match]
        return [path for _, path in sorted(steps)]

    def validate_unused(self) -> None:
        """Raise if the directory contains checkpoints, which a new run would overwrite."""
        if self.list_periodic_paths() or any(self.path.glob("best*.pth")):
            raise WigsegError(
                f"{self.path}: contains the checkpoints of an earlier run. "
                "Continue it with --resume, or choose another --work-dir."
            )
