import json
import os
import subprocess
import sys

# They meet through a file, because torch's own meeting point listens on every interface.
_MAIN = (
    "import os, torch.distributed as group; from remory.cli.main import main;"
    "group.init_process_group('gloo', os.environ['MEET'], world_size=2, rank=int(os.environ['RANK'])); main()"
)


def run_in_two_processes(words, folder):
    """The one JSON object that a `remory` command prints."""
    shared = {"MEET": (folder / "meet").as_uri(), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "MASTER_ADDR": "127.0.0.1"}
    command = [sys.executable, "-c", _MAIN, *map(str, words)]
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        first, second = (process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert ([process.returncode for process in processes], second) == ([0, 0], b"")
    return json.loads(first)
