"""Triton's entry point to the engine."""

import threading
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from remory.engine import metrics
from remory.engine.service import CallFailedError, Engine
from remory.errors import ConfigError
from remory.settings import ModelSettings, load
from remory.tensors import Array


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        # A stub built for numpy 1 loads under numpy 2 and then returns tensors with no bytes in them.
        probe = np.arange(4, dtype=np.uint8)
        if triton.Tensor("probe", probe).as_numpy().tobytes() != probe.tobytes():
            raise ConfigError(f"this Triton's Python backend does not work with numpy {np.__version__}")
        self._metrics = _Metrics()
        self._engine = Engine(load(ModelSettings), self._metrics.count)
        self._threads: list[threading.Thread] = []

    def execute(self, requests: list[Any]) -> None:
        """Returns at once and answers from a thread, or Triton would hold every other call until this one ends."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for request in requests:
            # The request's own memory is given back as this returns.
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            self._threads.append(threading.Thread(target=self._respond, args=(inputs, request.get_response_sender())))
            self._threads[-1].start()

    def finalize(self) -> None:
        for thread in self._threads:
            thread.join()
        self._metrics.close()

    def _respond(self, inputs: dict[str, Array], sender: Any) -> None:
        try:
            outputs = self._engine.serve(inputs, sender.is_cancelled)
            response = triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])
            sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except (CallFailedError, triton.TritonModelException) as error:
            code = getattr(triton.TritonError, error.code if isinstance(error, CallFailedError) else "INTERNAL")
            response = triton.InferenceResponse(error=triton.TritonError(str(error), code))
            sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class _Metrics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._families: list[Any] = []
        self._series: dict[tuple[str, ...], Any] = {}
        for name, (description, series) in metrics.SERIES.items():
            kind = triton.MetricFamily.GAUGE if name in metrics.GAUGES else triton.MetricFamily.COUNTER
            self._families.append(triton.MetricFamily(name=name, description=description, kind=kind))
            self._series |= {(name, *labels.values()): self._families[-1].Metric(labels=labels) for labels in series}

    def count(self, name: str, amount: float, **labels: str) -> None:
        # Two threads in one of Triton's metrics free each other's message, which crashes the server.
        with self._lock:
            self._series[name, *labels.values()].increment(amount)

    def close(self) -> None:
        """Triton demands that series go before their families."""
        self._series.clear()
        self._families.clear()
