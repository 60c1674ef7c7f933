"""The engine, which answers the protocol's calls.

Triton's model.py and the plain local server are both thin shells over it.
"""

import gc
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from remory.engine import metrics, protocol
from remory.engine.loading import load_encoder
from remory.engine.operations import Answer, Operation, OverflowedError, estimate_work
from remory.engine.scheduler import CallCancelledError, Scheduler
from remory.errors import InvalidInputError
from remory.model.cache import DeviceCache
from remory.settings import ModelSettings
from remory.tensors import Array

_log = logging.getLogger(__name__)

# Chunks and batches are divided by each of these in turn, until a call fits the device.
_SHRINKAGES = (1, 8)
# On a CPU, and inside cuBLAS, running out of memory is a plain RuntimeError with these words.
_OUT_OF_MEMORY_WORDS = ("can't allocate memory", "ALLOC_FAILED")


class CallFailedError(Exception):
    """A failure as the caller is to see it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        """One of `protocol.GRPC_CODES`."""


class Engine:
    """The loaded models, shared by any number of threads that call `serve`.

    The calls take turns at the device, and `describe` waits for none of them.
    """

    def __init__(
        self, settings: ModelSettings, count: metrics.Count = metrics.count_nothing
    ) -> None:
        # Load in a thread that ends, since a thread keeps its OpenMP team until then. Beside an
        # idle team, a call's own would outnumber the cores, and OpenMP would then put it to sleep
        # after every operation.
        with ThreadPoolExecutor(1) as loader:
            loaded = loader.submit(load_encoder, settings, for_speed=True)
            self.encoder, self.description, self._renderer = loaded.result()
        self.cache = DeviceCache(settings.engine_cache_bytes)
        self._scheduler = Scheduler(settings.chunk_tokens, count)
        self._count = count
        self._stall_timeout_s = settings.stall_timeout_s
        self._device_fault: str | None = None
        end_ids = self.encoder.actor.model.generation_config.eos_token_id
        if not isinstance(end_ids, list):
            end_ids = [end_ids]
        self._stop_ids = {*self.encoder.config.stop_ids, *end_ids}

    def serve(
        self, inputs: Mapping[str, Array], is_cancelled: Callable[[], bool]
    ) -> dict[str, Array]:
        """Answer one call. Any failure is a `CallFailedError`, and spares the other calls."""
        try:
            request = protocol.EngineRequest.from_inputs(inputs)
            result, tensors = self._answer(request, is_cancelled)
            return protocol.pack("RESULT", result, "RESULT_TENSORS", tensors)
        except CallFailedError:
            raise
        except CallCancelledError:
            raise CallFailedError("CANCELLED", "the caller cancelled the call") from None
        except InvalidInputError as error:
            raise CallFailedError("INVALID_ARG", str(error)) from error
        except OverflowedError as error:
            raise CallFailedError("INTERNAL", str(error)) from error
        except torch.AcceleratorError as error:
            # CUDA repeats such an error on every later call, so only a restart helps.
            _log.exception("the device failed")
            self._device_fault = f"the device failed, and the server must be restarted: {error}"
            raise CallFailedError("UNAVAILABLE", self._device_fault) from error
        except Exception as error:
            _log.exception("a call failed")
            raise CallFailedError("INTERNAL", f"{type(error).__name__}: {error}") from error

    def _answer(self, request: protocol.EngineRequest, is_cancelled: Callable[[], bool]) -> Answer:
        call = request.call
        self._check_device()
        if isinstance(call, protocol.Describe):
            if call.with_tokenizer:
                return self.description, {}
            return self.description.model_copy(update={"tokenizer_files": {}}), {}
        if call.fingerprint != self.description.model.fingerprint:
            # This passes: during an upgrade the caller asks again what is served, and starts over.
            raise CallFailedError("UNAVAILABLE", "the call names the fingerprint of another model")
        self._count(metrics.CALLS, 1, operation=call.operation)
        work = estimate_work(request, self.cache, packs=self.description.packs)
        with self._scheduler.device(work, is_cancelled) as before_step:
            for shrinkage in _SHRINKAGES:
                answer = self._run_unless_too_large(request, before_step, shrinkage)
                if answer is not None:
                    return answer
                self._free_memory()
            if self._scheduler.num_begun > 1:
                raise CallFailedError(
                    "UNAVAILABLE", "the device ran out of memory beside other calls"
                )
        advice = "lower REMORY_CONTEXT_LIMIT, REMORY_CHUNK_TOKENS or REMORY_BLOCKS_PER_BATCH"
        raise CallFailedError("INTERNAL", f"the device ran out of memory; {advice}")

    def _check_device(self) -> None:
        if self._device_fault:
            raise CallFailedError("UNAVAILABLE", self._device_fault)
        if self._scheduler.turn_s > self._stall_timeout_s:
            raise CallFailedError(
                "UNAVAILABLE", "the device has been at one chunk for over REMORY_STALL_TIMEOUT_S"
            )

    def _run_unless_too_large(
        self, request: protocol.EngineRequest, before_step: Callable[[int], None], shrinkage: int
    ) -> Answer | None:
        """Run the call, or return None if the device runs out of memory."""

        def wait_and_count(work: int, tokens: int) -> None:
            before_step(work)
            self._count(metrics.TOKENS, tokens, kind="read")

        operation = Operation(
            request=request,
            encoder=self.encoder.paced(wait_and_count, shrinkage),
            cache=self.cache,
            stop_ids=self._stop_ids,
            stored_dtype=getattr(torch, self.description.model.dtype),
            decode=self._renderer.decode,
            on_cached=lambda tokens: self._count(metrics.TOKENS, tokens, kind="cached"),
        )
        try:
            return operation.run()
        except (MemoryError, RuntimeError) as error:
            if _is_out_of_memory(error):
                return None
            raise

    def _free_memory(self) -> None:
        self._count(metrics.OUT_OF_MEMORY, 1)
        self.cache.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(words in str(error) for words in _OUT_OF_MEMORY_WORDS)
