"""Small made-up training data, and options that suit the tiny actor."""

import gzip
import json

from remory.training.options import Lengths, Recipe
from tests.support.histories import assistant, call, calls, history, result

LENGTHS = Lengths(room=256, max_history=900, max_targets=24)
FLAGS = ("--room", 256, "--max-history", 900, "--max-targets", 24)


def recipe(**changes):
    return Recipe(**{"lengths": LENGTHS, "block_tokens": 256, "limit": 8, "batch": 2, "picker_epochs": 2} | changes)


def conversation(task, run=0, steps=24):
    messages = history(0, task=f"Check account {task}.")
    for step in range(steps):
        code = f"{task * 7919 + run}-{step}"
        messages += [calls(call(f"c{step}", f"cat {code}.py")), result(f"c{step}", f"invoice {code} ok")]
    return {"task": f"task-{task}", "source": "made-up", "messages": [*messages, assistant("Done.")]}


def write_corpus(file, records=None):
    records = [conversation(task) for task in range(12)] if records is None else records
    text = "".join(json.dumps(record) + "\n" for record in records).encode()
    file.write_bytes(gzip.compress(text) if file.suffix == ".gz" else text)
    return file
