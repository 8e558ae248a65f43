"""The outcome of each job of a batch, and their summary."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from wigseg.jobs.output_paths import Job
from wigseg.rendering.confidence import DOUBTFUL_THRESHOLD


class JobResult(NamedTuple):
    job: Job | None  # None for an input that got no job.
    status: Literal["written", "skipped", "failed"]
    message: str = ""  # An error or a warning.
    confidence: float | None = None  # None for a failure, a video, or a skipped file that records none.

    @property
    def flag(self) -> Literal["empty", "doubtful", ""]:
        if self.confidence is None or self.confidence >= DOUBTFUL_THRESHOLD:
            return ""
        return "doubtful" if self.confidence else "empty"


def summarize_results(results: Sequence[JobResult], destination: str) -> str:
    counts = Counter(key for result in results for key in (result.status, result.flag))
    return (
        f"{counts['written']} written to {destination}, {counts['skipped']} skipped, "
        f"{counts['failed']} failed; {counts['doubtful']} doubtful, {counts['empty']} empty"
    )
