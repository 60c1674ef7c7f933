"""Triton's entry point to the embedder."""

from typing import Any

import triton_python_backend_utils as triton

from remory.engine.embedder import Embedder, failure_of


class TritonPythonModel:
    """Triton finds this class by its name, and calls its public methods."""

    def initialize(self, args: dict[str, str]) -> None:
        self._embedder = Embedder()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            outputs = self._embedder.serve(inputs)
        except Exception as error:
            code, message = failure_of(error)
            failure = triton.TritonError(message, getattr(triton.TritonError, code))
            return triton.InferenceResponse(error=failure)
        tensors = [triton.Tensor(name, array) for name, array in outputs.items()]
        return triton.InferenceResponse(tensors)
