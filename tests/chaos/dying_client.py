"""Submits the request in a JSON file, and dies once S3 has the job and before Redis hears of it."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import remory
from remory.jobs.queue import Queue


def main(request_file, last_words_file):
    def die(_queue, pending, _place):
        last_words_file.write_bytes(pending.to_bytes())
        os.kill(os.getpid(), signal.SIGKILL)

    Queue.enqueue = die
    client = remory.Client()
    while True:
        try:
            return client.compact(**json.loads(request_file.read_text()))
        except remory.UnavailableError:
            time.sleep(1)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
