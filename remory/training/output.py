"""A run's folder: the checkpoint at its top, and what the run needs to go on in `work/`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from remory.errors import InvalidInputError


@contextmanager
def claim(out: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Hold `out` for this run. It must be new, or hold the same run."""
    record, lock_file = out / "work" / "run.json", out / "work" / "lock"
    try:
        if not record.exists() and any(path not in (record.parent, lock_file) for path in out.rglob("*")):
            raise InvalidInputError(f"--out {out} is not empty, and holds no run to resume")
        record.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise InvalidInputError(f"another run is writing to {out}") from None
    except OSError as error:
        raise InvalidInputError(f"--out {out} cannot be written: {error.strerror}") from error
    with lock:
        # Before the first snapshot there is nothing to mix up, so a mistyped option can be corrected.
        if snapshot_file(out).exists() or (out / "manifest.json").exists():
            earlier = json.loads(record.read_text()) if record.exists() else {}
            if changed := [name for name, value in identity.items() if earlier.get(name) != value]:
                raise InvalidInputError(
                    f"{out} holds a run with another {', '.join(changed)}; repeat its options, or choose another --out"
                )
        else:
            record.write_text(json.dumps(identity, indent=2))
        yield


def snapshot_file(out: Path) -> Path:
    return out / "work" / "snapshot.safetensors"
