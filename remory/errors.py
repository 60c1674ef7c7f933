"""What can go wrong. The type decides both the retry policy and the command's exit code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class RemoryError(Exception):
    """Root of every error that this package raises on purpose."""


class InvalidInputError(RemoryError, ValueError):
    """The request itself is at fault, so sending it again cannot help."""


class BudgetError(InvalidInputError):
    """What may not be cut does not fit the budget."""


class HistoryMismatchError(InvalidInputError):
    """A memory was applied to a history other than the one that it folded."""


class ModelMismatchError(InvalidInputError):
    """A memory or a checkpoint met a model other than the one that it was made for."""


class SessionExistsError(InvalidInputError):
    """A fork or an import was given an id that is in use."""


class ConfigError(RemoryError):
    """A setting, a credential, a model file or an installed package is missing or wrong."""


class UnavailableError(RemoryError):
    """A service did not answer. The same call may work later."""


class QueueFullError(UnavailableError):
    """The tenant or the session has too many unfinished jobs. Nothing was stored."""

    def __init__(self, message: str, retry_after_s: float = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class CorruptDataError(RemoryError):
    """A stored object is missing, damaged, or in a format that this release cannot read."""


class TooLateError(RemoryError):
    """A job cannot be cancelled, since it has ended or is committing."""


class JobFailedError(RemoryError):
    """A job ended without a memory. The session's earlier versions are untouched."""


class JobCancelledError(JobFailedError):
    """A job was cancelled, or its session was deleted."""


class SessionDeletedError(JobCancelledError):
    """The session was deleted while it was in use."""


class NewerFormatError(CorruptDataError):
    """A later release wrote the record, so it must not be passed over as damaged."""


@contextmanager
def skipping_damage(on_error: Callable[[RemoryError], object]) -> Iterator[None]:
    """Report an object or folder that is damaged or forbidden, so that a loop can go on.

    An outage is still raised, since it would fail all the rest too.
    """
    try:
        yield
    except (ConfigError, CorruptDataError) as error:
        on_error(error)


def not_a_cursor(after: object) -> InvalidInputError:
    """Return the error for a listing's `after` that no page has given."""
    return InvalidInputError(f"after must be the `next` of an earlier page, got {after!r:.60}")
