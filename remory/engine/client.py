"""The engine's client, over Triton's gRPC API."""

import base64
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import tritonclient.grpc as triton
from pydantic import BaseModel
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from remory.cancellation import await_answer
from remory.context.render import Renderer
from remory.engine import protocol
from remory.engine.served import ServedModel
from remory.errors import ConfigError, InvalidInputError, RemoryError, UnavailableError
from remory.settings import ServiceSettings
from remory.tensors import SOFT_TOKENS, Array, load_tensors

R = TypeVar("R", bound=BaseModel)

# NOT_FOUND is what a Triton that is starting or draining answers.
_TRANSIENT_CODES = ("UNAVAILABLE", "NOT_FOUND", "CANCELLED")
_TRANSIENT_WORDS = ("not healthy", "shared memory pool")
# gRPC reports a certificate that it refuses as UNAVAILABLE. The words for a wrong name vary with
# its release.
_UNTRUSTED_WORDS = (
    "CERTIFICATE_VERIFY_FAILED",
    "Hostname Verification Check failed",
    "is not in peer certificate",
)
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", triton.MAX_GRPC_MESSAGE_SIZE),
    ("grpc.max_receive_message_length", triton.MAX_GRPC_MESSAGE_SIZE),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.enable_http_proxy", 0),
    # Each client has a connection of its own, to any one of the addresses behind the name.
    ("grpc.use_local_subchannel_pool", 1),
    (
        "grpc.service_config",
        '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}',
    ),
    # Pings find a server that has vanished in the middle of a long call. gRPC servers refuse more
    # frequent ones.
    ("grpc.keepalive_time_ms", 330_000),
]


class EngineError(RemoryError):
    """The engine failed on a valid call, and would again."""


class EngineBusyError(UnavailableError):
    """A call ran past its deadline."""


class TritonClient:
    """Calls Triton's models, and raises this project's errors in place of gRPC's."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self._url = settings.require("triton_url")
        self._timeout_s = settings.triton_timeout_s
        self._client = triton.InferenceServerClient(
            self._url,
            ssl=settings.triton_tls,
            root_certificates=settings.triton_ca_file,
            certificate_chain=settings.triton_cert_file,
            private_key=settings.triton_key_file,
            channel_args=_CHANNEL_OPTIONS,
        )
        self._renderers: dict[str, Renderer] = {}
        """The last renderer loaded, by its model's fingerprint."""

    @contextmanager
    def one_replica(self) -> Iterator["TritonClient"]:
        """Yield a client with a connection of its own, and close it afterwards.

        That spreads jobs over replicas, and keeps a job's calls where its work is cached.
        """
        client = TritonClient(self._settings)
        client._renderers = self._renderers
        with closing(client):
            yield client

    def close(self) -> None:
        self._client.close()

    def describe(self, timeout_s: float | None = None) -> protocol.Description:
        """Ask what is served, without the tokenizer's files.

        This is a real inference, so it also checks the engine's health. Triton's own health checks
        pass even when its Python stub is dead.
        """
        request = protocol.EngineRequest(protocol.Describe())
        description, _ = self.call(request, protocol.Description, timeout_s)
        return description

    def served_model(self) -> ServedModel:
        """Return the model that is served now. Its tokenizer is fetched only when it has changed.

        The engine is asked each time, or a job that makes no other call would miss an upgrade.
        """
        description = self.describe()
        renderer = self._renderers.get(description.model.fingerprint)
        if renderer is None:
            request = protocol.EngineRequest(protocol.Describe(with_tokenizer=True))
            description, _ = self.call(request, protocol.Description)
            self._renderers.clear()
            renderer = _load_renderer(description.tokenizer_files)
            self._renderers[description.model.fingerprint] = renderer
        return ServedModel(description, renderer)

    def generate(
        self,
        fingerprint: str,
        prompt_ids: list[int],
        max_new_tokens: int,
        soft: tuple[int, Array] | None = None,
    ) -> tuple[list[int], bool]:
        """Return the actor's greedy reply, and whether the actor ended it itself.

        `soft` is a position in the prompt, and the soft tokens that stand there.
        """
        soft_start = 0
        tensors = {}
        if soft:
            soft_start, rows = soft
            tensors[SOFT_TOKENS] = rows
        call = protocol.Generate(
            fingerprint=fingerprint, max_new_tokens=max_new_tokens, soft_start=soft_start
        )
        request = protocol.EngineRequest(call, {"PROMPT_IDS": prompt_ids}, tensors)
        result, _ = self.call(request, protocol.Generated)
        return result.token_ids, result.finished

    def call(
        self, request: protocol.EngineRequest, result_type: type[R], timeout_s: float | None = None
    ) -> tuple[R, dict[str, Array]]:
        """Send one call to the engine, and return its result and its tensors."""
        outputs = self.infer(protocol.MODEL_NAME, request.to_inputs(), timeout_s)
        result = result_type.model_validate_json(outputs["RESULT"].item())
        return result, load_tensors(outputs["RESULT_TENSORS"].data)

    def infer(
        self, model: str, arrays: Mapping[str, Array], timeout_s: float | None = None
    ) -> dict[str, Array]:
        """Run one of Triton's models. If this thread's work is cancelled, so is the call."""
        inputs = [_as_input(name, array) for name, array in arrays.items()]
        answers: SimpleQueue[Any] = SimpleQueue()
        call = self._client.async_infer(
            model,
            inputs,
            lambda result, error: answers.put(error or result),
            client_timeout=timeout_s or self._timeout_s,
        )
        answer = await_answer(answers, call.cancel)
        if isinstance(answer, InferenceServerException):
            raise self._translate(answer) from answer
        outputs = answer.get_response().outputs
        return {output.name: answer.as_numpy(output.name) for output in outputs}

    def _translate(self, error: InferenceServerException) -> RemoryError:
        code = str(error.status()).removeprefix("StatusCode.")
        message = error.message()
        if code == "INVALID_ARGUMENT":
            return InvalidInputError(message)
        if code == "DEADLINE_EXCEEDED":
            return EngineBusyError(f"Triton at {self._url} did not answer in time")
        if code == "UNAVAILABLE" and any(words in message for words in _UNTRUSTED_WORDS):
            return ConfigError(
                f"the certificate of Triton at {self._url} is not trusted: {message}"
            )
        if code in _TRANSIENT_CODES or any(words in message for words in _TRANSIENT_WORDS):
            return UnavailableError(f"Triton at {self._url} is unavailable: {message}")
        return EngineError(f"Triton at {self._url} failed: {message}")


def _as_input(name: str, array: Array) -> Any:
    tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array)


def _load_renderer(files: Mapping[str, str]) -> Renderer:
    # Transformers takes seconds to import, and `remory status` has no use for it.
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / Path(name).name).write_bytes(base64.b64decode(content))
        return Renderer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
