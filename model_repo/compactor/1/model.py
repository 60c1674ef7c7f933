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
    """Triton finds this class by its name, and calls its three public methods."""

    def initialize(self, args: dict[str, str]) -> None:
        # A stub built for numpy 1 loads under numpy 2, and then returns tensors with no bytes.
        probe = np.arange(4, dtype=np.uint8)
        if triton.Tensor("probe", probe).as_numpy().tobytes() != probe.tobytes():
            raise ConfigError(
                f"this Triton's Python backend does not work with numpy {np.__version__}"
            )
        self._metrics = _Metrics()
        self._engine = Engine(load(ModelSettings), self._metrics.count)
        self._threads: list[threading.Thread] = []

    def execute(self, requests: list[Any]) -> None:
        """Start a thread to answer each request, and return at once.

        Otherwise Triton would hold every other call until these had ended. There is no pool,
        because an idle thread keeps its OpenMP team, which slows the others on a CPU.
        """
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for request in requests:
            # The request's own memory is given back as this returns.
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            sender = request.get_response_sender()
            thread = threading.Thread(target=self._respond, args=(inputs, sender))
            self._threads.append(thread)
            thread.start()

    def finalize(self) -> None:
        for thread in self._threads:
            thread.join()
        self._metrics.close()

    def _respond(self, inputs: dict[str, Array], sender: Any) -> None:
        try:
            outputs = self._engine.serve(inputs, sender.is_cancelled)
            tensors = [triton.Tensor(name, array) for name, array in outputs.items()]
            _send(sender, triton.InferenceResponse(tensors))
        except (CallFailedError, triton.TritonModelException) as error:
            code = error.code if isinstance(error, CallFailedError) else "INTERNAL"
            failure = triton.TritonError(str(error), getattr(triton.TritonError, code))
            _send(sender, triton.InferenceResponse(error=failure))


def _send(sender: Any, response: Any) -> None:
    sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class _Metrics:
    """The engine's metrics, registered with Triton."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._families: list[Any] = []
        self._series: dict[tuple[str, ...], Any] = {}
        for name, (description, series) in metrics.SERIES.items():
            is_gauge = name in metrics.GAUGES
            kind = triton.MetricFamily.GAUGE if is_gauge else triton.MetricFamily.COUNTER
            family = triton.MetricFamily(name=name, description=description, kind=kind)
            self._families.append(family)
            for labels in series:
                self._series[name, *labels.values()] = family.Metric(labels=labels)

    def count(self, name: str, amount: float, **labels: str) -> None:
        # Two threads in one of Triton's metrics free each other's message, and crash the server.
        with self._lock:
            self._series[name, *labels.values()].increment(amount)

    def close(self) -> None:
        """Drop the metrics. Triton demands that series go before their families."""
        self._series.clear()
        self._families.clear()
