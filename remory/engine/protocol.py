"""What crosses the wire between a worker and Triton's two models, the engine and the embedder.

It matches model_repo/*/config.pbtxt. A call to the engine is JSON in CALL, with its token ids as
INT32 inputs. Soft tokens travel both ways as the bytes of a safetensors file, so one model
configuration serves every dtype, bit for bit.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from remory.errors import InvalidInputError
from remory.history.messages import valid_unicode
from remory.store.records import ModelInfo
from remory.tensors import Array, load_tensors, save_tensors

MODEL_NAME = "compactor"
EMBEDDER_NAME = "embedder"
ID_INPUTS = ("PREFIX_IDS", "HISTORY_IDS", "SUMMARY_IDS", "PROMPT_IDS")

# Triton's name for each way in which a call can fail, and gRPC's.
GRPC_CODES = {
    "INVALID_ARG": "INVALID_ARGUMENT",
    "UNAVAILABLE": "UNAVAILABLE",
    "CANCELLED": "CANCELLED",
    "INTERNAL": "INTERNAL",
}


class Describe(BaseModel, frozen=True):
    """Asks what is served. The answer is a `Description`."""

    operation: Literal["describe"] = "describe"
    with_tokenizer: bool = False


class EarlierMemory(BaseModel, frozen=True):
    """A memory that a compaction builds on: the session's own, or a sub-agent's."""

    tensor: str
    """The name of its rows in TENSORS."""
    summary_ids: list[int]
    node_depths: list[int]


class ReadsSource(BaseModel, frozen=True):
    """The fields of a call that reads a compaction's source, from PREFIX_IDS and HISTORY_IDS."""

    fingerprint: str
    tenant: str = ""
    """Only calls that name the same tenant share cached work."""
    shared_length: NonNegativeInt = 0
    """How much of the prefix the tenant's other sessions may begin with too."""
    previous: EarlierMemory | None = None


class Encode(ReadsSource, frozen=True):
    """Asks for the soft tokens that go with SUMMARY_IDS. The answer is an `Encoded`.

    PROMPT_IDS, if sent, are the text that will follow the soft tokens. A network that packs leaves
    out what that text holds.
    """

    operation: Literal["encode"] = "encode"
    max_soft_tokens: PositiveInt | None = None
    branches: list[EarlierMemory] = Field(default_factory=list)


class Summarise(ReadsSource, frozen=True):
    """Asks for the actor's reply to PROMPT_IDS after the source. The answer is a `Generated`.

    The engine keeps the source's features for the `Encode` that follows.
    """

    operation: Literal["summarise"] = "summarise"
    max_new_tokens: PositiveInt


class Generate(BaseModel, frozen=True):
    """Asks for the actor's reply to PROMPT_IDS. The answer is a `Generated`.

    The tensor `soft_tokens`, if sent, replaces the embeddings from `soft_start` on.
    """

    operation: Literal["generate"] = "generate"
    fingerprint: str
    max_new_tokens: PositiveInt
    soft_start: NonNegativeInt = 0


class Nearest(BaseModel, frozen=True):
    """Asks which tokens the tensor `soft_tokens` is most like. The answer is a `NearestTokens`."""

    operation: Literal["nearest"] = "nearest"
    fingerprint: str
    count: int = Field(default=3, ge=1, le=16)


Call = Describe | Encode | Summarise | Generate | Nearest
_CALL: TypeAdapter[Call] = TypeAdapter(Annotated[Call, Field(discriminator="operation")])


class Description(BaseModel, frozen=True):
    """The served model, and what a worker needs to know to plan a compaction for it."""

    model: ModelInfo
    device: str
    context_limit: int
    node_rows: int
    keeps_frontier: bool = False
    """Whether a later compaction reads the earlier soft tokens without their summary."""
    packs: bool = False
    """Whether the network chooses anew from the whole folded history at each compaction."""
    budget_share: float | None = None
    """The share of the room that the checkpoint has earned, if it records one."""
    max_soft_tokens: int | None = None
    actor_summarises: bool
    """Whether the network was trained on summaries that a model wrote."""
    summary_prompt: str | None
    summary_schema: dict[str, Any] | None
    summary_suffix_ids: list[int] | None
    tokenizer_files: dict[str, str]
    """Base64 by file name. Workers load this tokenizer, so it cannot differ from the actor's."""


class Encoded(BaseModel, frozen=True):
    node_depths: list[int]
    source_tokens: int
    num_windows: int
    merged_short_runs: bool
    prefix_tokens_skipped: int


class Generated(BaseModel, frozen=True):
    token_ids: list[int]
    finished: bool


class NearestTokens(BaseModel, frozen=True):
    rows: list[list[tuple[str, float]]]
    """For each soft token: the text of the nearest input embeddings, and their cosines."""


@dataclass(frozen=True)
class EngineRequest:
    """A call with its token ids and tensors, to and from Triton's named inputs."""

    call: Call
    ids: Mapping[str, list[int]] = field(default_factory=dict)
    tensors: Mapping[str, Array] = field(default_factory=dict)

    def to_inputs(self) -> dict[str, Array]:
        inputs = {name: np.array(ids, dtype=np.int32) for name, ids in self.ids.items() if ids}
        return inputs | pack("CALL", self.call, "TENSORS", self.tensors)

    @classmethod
    def from_inputs(cls, inputs: Mapping[str, Array]) -> Self:
        try:
            call = _CALL.validate_json(inputs["CALL"].item())
        except ValidationError as error:
            raise InvalidInputError(f"CALL is invalid: {_list_problems(error)}") from None
        ids: dict[str, list[int]] = {
            name: inputs[name].tolist() if name in inputs else [] for name in ID_INPUTS
        }
        tensors = load_tensors(inputs["TENSORS"].data) if "TENSORS" in inputs else {}
        return cls(call, ids, tensors)


def pack(
    json_name: str, message: BaseModel, tensors_name: str, tensors: Mapping[str, Array]
) -> dict[str, Array]:
    """Return a message and its tensors as two of Triton's arrays, under the given names."""
    return {
        json_name: np.array([message.model_dump_json().encode()], dtype=object),
        tensors_name: np.frombuffer(save_tensors(tensors), dtype=np.uint8),
    }


Purpose = Literal["query", "document"]
"""What a text is embedded for. Some models are trained to see a different prompt before each."""


class Embeddings(NamedTuple):
    vectors: Array
    """Unit rows in float32, one for each text."""
    fingerprint: str
    """A hash of the model's files. Vectors can be compared only if theirs is the same."""


Embed = Callable[[Sequence[str], Purpose], Embeddings]


def embed_through(infer: Callable[[str, dict[str, Array]], Mapping[str, Array]]) -> Embed:
    """Return an `Embed` that uses Triton. `infer` calls one of Triton's models by its name."""

    def embed(texts: Sequence[str], purpose: Purpose) -> Embeddings:
        inputs = {"TEXTS": as_strings(texts), "PURPOSE": as_strings([purpose])}
        outputs = infer(EMBEDDER_NAME, inputs)
        return Embeddings(outputs["VECTORS"], outputs["FINGERPRINT"].item().decode())

    return embed


def as_strings(texts: Sequence[str]) -> Array:
    """Return texts as an array of Triton's BYTES type."""
    return np.array([valid_unicode(text).encode() for text in texts], dtype=object)


def _list_problems(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        path = ".".join(str(part) for part in problem["loc"])
        problems.append(f"{path}: {problem['msg']}")
    return "; ".join(problems)
