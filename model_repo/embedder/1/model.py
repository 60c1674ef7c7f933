"""Triton's entry point to the embedder."""

from typing import Any

import triton_python_backend_utils as triton

from remory.engine.embedder import Embedder, failure_of


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._embedder = Embedder()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            outputs = self._embedder.serve({tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        except Exception as error:
            code, message = failure_of(error)
            return triton.InferenceResponse(error=triton.TritonError(message, getattr(triton.TritonError, code)))
        return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])
