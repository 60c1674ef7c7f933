"""What the proxy needs of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

from remory.autocompact.history import History
from remory.errors import InvalidInputError
from remory.gateway.protocols.chat.reply import ChatReply
from remory.gateway.protocols.pieces import Piece, context_pieces
from remory.gateway.protocols.rounds import Rounds
from remory.history.formats.fields import Record
from remory.history.messages import Message, Tool


class UnsupportedError(InvalidInputError):
    """A request needs what chat completions cannot say, and the upstream speaks nothing else."""

    def __init__(self, names: Sequence[str]) -> None:
        listed = ", ".join(f"{name:.80}" for name in list(dict.fromkeys(names))[:10])
        super().__init__(f"not supported by an upstream that takes only chat completions: {listed}")


class Protocol(ABC):
    """How a protocol's requests and replies are shaped."""

    route: str
    history_field: str
    names_events: bool
    """Whether a stream's events have names. If not, `[DONE]` ends it."""

    @abstractmethod
    def reply_tokens(self, fields: Record) -> Any:
        """Return the request's limit on the reply, which is not checked."""

    @abstractmethod
    def prompt_tokens(self, event: Record) -> int:
        """Return the prompt's length if this event or whole reply states it, and else 0."""

    @abstractmethod
    def definition(self, tool: Tool) -> Record:
        """Write a tool of chat completions in this protocol."""

    @abstractmethod
    def rounds(self, hidden_tools: Collection[str]) -> Rounds: ...

    @abstractmethod
    def failure(self, message: str, first: Record, num_sent: int) -> Record:
        """Return the event that ends a failed stream, given its first and how many were sent."""

    def error_in(self, event: Record) -> Any:
        """Return the error that an event reports, if it does."""
        return event.get("error")

    def is_preamble(self, event: Record) -> bool:
        """Tell whether a server sends this event before it has checked the prompt's length."""
        return False


class ReplyWriter(ABC):
    """Writes a chat reply in another protocol. Each method returns the events to send."""

    whole: Record
    """The reply as it is without streaming. It is complete after `finish`."""

    @abstractmethod
    def start(self) -> list[Record]: ...

    @abstractmethod
    def think(self, text: str) -> list[Record]: ...

    @abstractmethod
    def say(self, text: str) -> list[Record]: ...

    @abstractmethod
    def keep_alive(self) -> list[Record]: ...

    @abstractmethod
    def finish(self, reply: ChatReply) -> list[Record]:
        """Write the calls, which servers may interleave and so are sent whole, and end."""

    @abstractmethod
    def fail(self, message: str) -> list[Record]: ...


class Translatable(Protocol):
    """A protocol other than chat completions. Its readers raise `InvalidInputError`."""

    names_events = True

    @abstractmethod
    def pieces(self, fields: Record) -> list[Piece]: ...

    @abstractmethod
    def rewrite(self, message: Message, original: Piece | None) -> list[Record]:
        """Write a chat message in this protocol. `original` is what it is a shortened form of."""

    @abstractmethod
    def chat_tools(self, fields: Record) -> tuple[list[Tool], list[str]]:
        """Return the tools as chat completions has them, and the names of those that it cannot."""

    @abstractmethod
    def chat_options(self, fields: Record) -> Record:
        """Return a chat request without messages and tools, or raise `UnsupportedError`."""

    @abstractmethod
    def writer(self, fields: Record) -> ReplyWriter: ...

    @abstractmethod
    def error(self, status: int, message: str) -> Record:
        """Return an error's body."""

    def has_whole_history(self, fields: Record) -> bool:
        """Tell whether the request holds its history, and does not leave it to the upstream."""
        return True

    def join(self, pieces: Sequence[Piece]) -> list[Record]:
        return [entry for piece in pieces for entry in piece.entries]

    def context_entries(self, pieces: Sequence[Piece], history: History) -> list[Record]:
        """Return what goes into `history_field`: the history with its memory applied."""
        manifest = history.memory.manifest if history.memory else None
        if manifest is None or manifest.fold is None:
            return self.join(pieces)
        prefix, written, tail = manifest.fold.unrepaired(history.messages, manifest.marker)
        context = (history.with_own_system(prefix), written, tail)
        return self.join(context_pieces(pieces, context, self.rewrite))


def other_options(
    fields: Record, handled: Collection[str], refused: dict[str, Callable[[Any], object]]
) -> Record:
    """Return the fields that need no translation, among them any that only the upstream knows.

    `refused` has a test for each field that chat completions lacks: whether its value is in use.
    """
    in_use = [name for name, is_in_use in refused.items() if is_in_use(fields.get(name))]
    if in_use:
        raise UnsupportedError(in_use)
    return {
        name: value
        for name, value in fields.items()
        if name not in handled and name not in refused and value is not None
    }
