"""Combines the requests that wait for the model into one batch."""

from collections import deque
from concurrent.futures import Executor, Future

import numpy as np

from wigseg.io.images import DecodedImage
from wigseg.serve.model_pool import ModelPool


class RequestBatcher:
    """No request waits for a batch to fill: a batch has those that arrived while the model was busy."""

    def __init__(self, models: ModelPool, model_executor: Executor) -> None:
        self._models, self._model_executor = models, model_executor
        self._pending: deque[tuple[str | None, DecodedImage, Future[np.ndarray]]] = deque()

    def predict_mask(self, model_name: str | None, image: DecodedImage) -> np.ndarray:
        """Return the salient object's mask. It blocks, so call it on a job's thread."""
        future: Future[np.ndarray] = Future()
        self._pending.append((model_name, image, future))
        self._model_executor.submit(self._predict_pending)
        return future.result()

    def _predict_pending(self) -> None:
        """Each call completes at least the oldest request, so none is left."""
        batch = [self._pending.popleft()] if self._pending else []
        while batch and self._pending and self._pending[0][0] == batch[0][0]:
            batch.append(self._pending.popleft())
        while batch:
            try:
                predictor = self._models.get_predictor(batch[0][0])
                for mask in predictor.predict_batch([image for _, image, _ in batch]):
                    batch.pop(0)[2].set_result(mask)
            except Exception as error:  # It belongs to the first request without a result.
                batch.pop(0)[2].set_exception(error)
