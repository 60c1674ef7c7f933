"""The agent measure: every task under every condition."""

import copy
import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import NamedTuple

from remory.context.render import Renderer
from remory.engine.served import ServedModel
from remory.evaluation.agent.conditions import (
    MEMORY,
    TEXT_CONDITIONS,
    Conditions,
    WithSoftTokens,
)
from remory.evaluation.agent.episodes import Episode, play
from remory.evaluation.agent.parallel import run_all
from remory.evaluation.agent.server import ModelServer, NotAskedError
from remory.evaluation.agent.tasks import Task
from remory.hashing import hash_json
from remory.history.media import without_base64
from remory.history.messages import map_strings
from remory.settings import WorkerSettings
from remory.training.reporting import Reporter


class Played(NamedTuple):
    """One task's episodes, by condition."""

    episodes: dict[str, Episode]
    unusable_summaries: int
    summaries: int


def play_tasks(
    tasks: Sequence[Task],
    server: ModelServer,
    served: ServedModel,
    settings: WorkerSettings,
    *,
    room: int,
    parallel: int,
    reporter: Reporter,
    with_soft_tokens: WithSoftTokens | None = None,
) -> list[Played]:
    local = threading.local()

    def play_task(task: Task, server: ModelServer) -> Played:
        # A tokenizer changes its own settings as it encodes, so threads cannot share one.
        if not hasattr(local, "served"):
            renderer = Renderer(copy.deepcopy(served.renderer.tokenizer))
            local.served = replace(served, renderer=renderer)
        conditions = Conditions(task, room, local.served, server, settings, with_soft_tokens)
        episodes = {name: play(task, conditions.start(name), server) for name in TEXT_CONDITIONS}
        if with_soft_tokens:
            episodes[MEMORY] = _play_with_memory(task, conditions, server)
        return Played(episodes, *conditions.unusable_summaries)

    return run_all("Tasks", tasks, play_task, server, parallel, reporter)


def _play_with_memory(task: Task, conditions: Conditions, server: ModelServer) -> Episode:
    """The whole episode is kept, since replaying it would have the service compact again."""
    name = hash_json([server.model, server.max_tokens, task.history, conditions.budget])
    file = server.replies / f"memory-{name}.json"
    with suppress(FileNotFoundError, ValueError):
        return Episode(**json.loads(file.read_bytes()))
    if server.only_replays:
        raise NotAskedError
    episode = play(task, conditions.start(MEMORY), server)
    episode.messages = map_strings(episode.messages, without_base64)
    server.keep(file, asdict(episode))
    return episode
