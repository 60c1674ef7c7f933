"""What can go wrong. The type decides both the retry policy and the command's exit code."""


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


class ConfigError(RemoryError):
    """A setting, a credential, a model file or an installed package is missing or wrong."""


class UnavailableError(RemoryError):
    """A service did not answer. The same call may work later."""


class CorruptDataError(RemoryError):
    """A stored object is missing, damaged, or in a format that this release cannot read."""


class JobFailedError(RemoryError):
    """A job ended without a memory. The session's earlier versions are untouched."""
