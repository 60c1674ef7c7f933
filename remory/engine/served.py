"""What a worker needs of the engine. This imports no Triton client, which a worker may lack."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from pydantic import BaseModel

from remory.context.render import Renderer
from remory.engine.protocol import Description, EngineRequest
from remory.tensors import Array

R = TypeVar("R", bound=BaseModel)


@dataclass(frozen=True)
class ServedModel:
    """The model that memories are made for now, and a renderer that counts its tokens."""

    description: Description
    renderer: Renderer
    has_engine: bool = True
    why_estimated: str | None = None
    """Why the renderer has the stand-in tokenizer and not the model's own, if it does."""


class EngineClient(Protocol):
    """`TritonClient` documents these methods. `NoEngine` answers only the first three."""

    def one_replica(self) -> AbstractContextManager["EngineClient"]: ...

    def describe(self, timeout_s: float | None = None) -> Description: ...

    def served_model(self) -> ServedModel: ...

    def generate(
        self, fingerprint: str, prompt_ids: list[int], max_new_tokens: int
    ) -> tuple[list[int], bool]: ...

    def call(self, request: EngineRequest, result_type: type[R]) -> tuple[R, dict[str, Array]]: ...

    def infer(
        self, model: str, arrays: Mapping[str, Array], timeout_s: float | None = None
    ) -> dict[str, Array]: ...
