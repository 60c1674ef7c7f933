"""Triton's entry point to the engine."""

from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from remory.engine.service import CallFailedError, Engine
from remory.errors import ConfigError
from remory.settings import ModelSettings, load


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # A stub built for numpy 1 loads under numpy 2 and then returns tensors with no bytes in them.
        probe = np.arange(4, dtype=np.uint8)
        if triton.Tensor("probe", probe).as_numpy().tobytes() != probe.tobytes():
            raise ConfigError(f"this Triton's Python backend does not work with numpy {np.__version__}")
        self._engine = Engine(load(ModelSettings))

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        try:
            outputs = self._engine.serve(inputs, request.is_cancelled)
        except CallFailedError as error:
            # Raising would fail every request that Triton passed in with this one.
            code = getattr(triton.TritonError, error.code)
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))
        return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])
