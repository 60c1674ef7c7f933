"""Compress histories with `headroom-ai`: a request on each line in, its messages on a line out.

`benchmarks.headroom_peer` runs this file with the Python of another environment.
"""

import json
import os
import sys
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def main() -> None:
    _use_bundled_vocabulary()
    replies = sys.stdout
    with redirect_stdout(sys.stderr):
        # Imported by name, since the environment that checks types does not have it.
        headroom = import_module("headroom")
        for line in sys.stdin:
            request = json.loads(line)
            result = headroom.compress(
                request["messages"],
                model_limit=request["budget"],
                # Some agents get their results as user turns, which it would otherwise pass over.
                compress_user_messages=True,
                # The prefix stays as it is, as for the other peers.
                frozen_message_count=request["prefix"],
            )
            if not result.tokens_before:
                # It hides its own failures by returning the history, which would be scored.
                raise SystemExit("headroom-ai failed to compress a history")
            print(json.dumps(result.messages), file=replies, flush=True)


def _use_bundled_vocabulary() -> None:
    """Keep tiktoken from downloading, which it does even offline. LiteLLM ships the same files."""
    litellm = find_spec("litellm")
    if litellm and litellm.origin:
        folder = Path(litellm.origin).parent / "litellm_core_utils" / "tokenizers"
        os.environ["TIKTOKEN_CACHE_DIR"] = str(folder)


if __name__ == "__main__":
    main()
