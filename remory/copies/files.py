"""Opening the files of an export and of an import."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from remory.errors import InvalidInputError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that only its owner can read, and that takes `path`'s place once it is whole."""
    try:
        if path.exists() and not path.is_file():
            # Renaming would replace a device or a pipe, such as /dev/stdout.
            with path.open("wb") as target, tempfile.TemporaryFile() as whole:
                yield whole
                whole.seek(0)
                shutil.copyfileobj(whole, target)
            return
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".remory-", delete=False) as file:
            try:
                yield file
                file.flush()
                Path(file.name).replace(path)
            finally:
                Path(file.name).unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be written: {error.strerror}") from error


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InvalidInputError(f"{path} cannot be read: {error.strerror}") from error
        if not file.seekable():
            raise InvalidInputError(f"{path} is a pipe, and an import needs a file")
        yield file
