"""Starting background processes, and finding them again from a later command.

Each carries a secret label in its environment, and its children inherit it. Unlike a process id, a
label is never reused by a stranger, and it still finds the children of a parent that was killed.
"""

import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_LABEL = "REMORY_LOCAL_PROCESS"
_KILL_WAIT_S = 10
_REAP_WAIT_S = 3


def spawn(
    label: str, command: Sequence[object], environment: Mapping[str, str], log: Path
) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        return subprocess.Popen(
            [str(word) for word in command],
            env={**environment, _LABEL: label},
            # Not the user's folder, where a worker.py of theirs would shadow ours.
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def find(label: str) -> list[psutil.Process]:
    """Return the live processes with this label, parents before their children."""
    found = [each for each in psutil.process_iter() if _label_of(each) == label]
    pids = {each.pid for each in found}
    return sorted(found, key=lambda each: _parent_of(each) in pids)


def stop(labels: Iterable[str], grace_s: float) -> None:
    """For each label in turn, ask the parent to stop, and after `grace_s` kill what is left."""
    stopped = [process for label in labels for process in _stop_one(label, grace_s)]
    # Until they are reaped, `ps` still lists them.
    psutil.wait_procs(stopped, timeout=_REAP_WAIT_S)


def _stop_one(label: str, grace_s: float) -> list[psutil.Process]:
    known = find(label)
    pids = {each.pid for each in known}
    for process in known:
        if _parent_of(process) not in pids:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
    _wait(known, grace_s)
    while left := find(label):
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _wait(left, _KILL_WAIT_S)
    return known


def _wait(processes: list[psutil.Process], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A dying process's first thread turns zombie while the others still hold its ports.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False


def _label_of(process: psutil.Process) -> str | None:
    try:
        return process.environ().get(_LABEL)
    except (psutil.Error, OSError):
        return None


def _parent_of(process: psutil.Process) -> int | None:
    try:
        return process.ppid()
    except psutil.NoSuchProcess:
        return None
