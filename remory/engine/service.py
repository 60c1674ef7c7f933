"""Answers the protocol's calls. Triton's model.py and the plain local server are both thin shells over it."""

import logging
from collections.abc import Callable, Mapping

import torch
from pydantic import BaseModel

from remory.engine import protocol
from remory.engine.loading import load_encoder
from remory.errors import InvalidInputError
from remory.model.arrays import to_array, to_tensor
from remory.model.source import SoftMemory, check_ids, check_rows
from remory.model.tokens import Tokens
from remory.settings import ModelSettings
from remory.tensors import SOFT_TOKENS, Array

_log = logging.getLogger(__name__)

_Answer = tuple[BaseModel, dict[str, Array]]


class CallFailedError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        """One of `protocol.GRPC_CODES`."""


class Engine:
    """Serves one call at a time."""

    def __init__(self, settings: ModelSettings) -> None:
        self.encoder, self.description, _ = load_encoder(settings)
        stops = self.encoder.actor.model.generation_config.eos_token_id
        self._stop_ids = {*self.encoder.config.stop_ids, *(stops if isinstance(stops, list) else [stops])}

    def serve(self, inputs: Mapping[str, Array], is_cancelled: Callable[[], bool]) -> dict[str, Array]:
        """Any failure is a `CallFailedError`, and leaves the engine as it was."""

        def stop_if_cancelled() -> None:
            if is_cancelled():
                raise CallFailedError("CANCELLED", "the caller cancelled the call")

        self.encoder.actor.between_chunks = stop_if_cancelled
        try:
            result, tensors = self._answer(protocol.EngineRequest.from_inputs(inputs))
            return protocol.pack("RESULT", result, "RESULT_TENSORS", tensors)
        except CallFailedError:
            raise
        except InvalidInputError as error:
            raise CallFailedError("INVALID_ARG", str(error)) from error
        except torch.OutOfMemoryError as error:
            advice = "lower REMORY_CHUNK_TOKENS, REMORY_BLOCKS_PER_BATCH or REMORY_CONTEXT_LIMIT"
            raise CallFailedError("INTERNAL", f"the device ran out of memory; {advice}") from error
        except Exception as error:
            _log.exception("a call failed")
            raise CallFailedError("INTERNAL", f"{type(error).__name__}: {error}") from error

    def _answer(self, request: protocol.EngineRequest) -> _Answer:
        call = request.call
        if isinstance(call, protocol.Describe):
            return self.description.model_copy(update={} if call.with_tokenizer else {"tokenizer_files": {}}), {}
        if call.fingerprint != self.description.model.fingerprint:
            # A passing fault: during an upgrade the caller asks again what is served, and starts over.
            raise CallFailedError("UNAVAILABLE", "the call names the fingerprint of another model")
        if isinstance(call, protocol.Encode):
            return self._encode(call, request)
        return self._generate(call, request)

    def _encode(self, call: protocol.Encode, request: protocol.EngineRequest) -> _Answer:
        def memory(earlier: protocol.EarlierMemory) -> SoftMemory:
            if earlier.tensor not in request.tensors:
                raise InvalidInputError(f"TENSORS lacks {earlier.tensor!r}")
            return SoftMemory(earlier.summary_ids, to_tensor(request.tensors[earlier.tensor]), earlier.node_depths)

        encoding = self.encoder.encode(
            request.ids["PREFIX_IDS"],
            request.ids["HISTORY_IDS"],
            request.ids["SUMMARY_IDS"],
            previous=memory(call.previous) if call.previous else None,
            branches=[memory(branch) for branch in call.branches],
            max_soft_tokens=call.max_soft_tokens,
        )
        if not encoding.memory.rows.isfinite().all():
            raise CallFailedError("INTERNAL", "the soft tokens overflowed; set REMORY_DTYPE to bfloat16 or float32")
        result = protocol.Encoded(
            node_depths=list(encoding.memory.node_depths),
            source_tokens=encoding.source_tokens,
            num_windows=encoding.num_windows,
            merged_short_runs=encoding.merged_short_runs,
            prefix_tokens_skipped=encoding.prefix_tokens_skipped,
        )
        return result, {SOFT_TOKENS: to_array(encoding.memory.rows)}

    def _generate(self, call: protocol.Generate, request: protocol.EngineRequest) -> _Answer:
        actor, prompt = self.encoder.actor, Tokens(request.ids["PROMPT_IDS"])
        check_ids("the prompt", prompt.ids, actor)
        if SOFT_TOKENS in request.tensors:
            rows = to_tensor(request.tensors[SOFT_TOKENS])
            check_rows(rows, actor)
            if call.soft_start + len(rows) > len(prompt):
                raise InvalidInputError("the soft tokens run past the end of the prompt")
            prompt = Tokens(prompt.ids, ((call.soft_start, rows),))
        token_ids, finished = actor.generate(prompt, call.max_new_tokens, self._stop_ids)
        return protocol.Generated(token_ids=token_ids, finished=finished), {}
