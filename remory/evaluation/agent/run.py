"""The agent measure: every task under every condition."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import replace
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
from remory.evaluation.agent.server import ModelServer
from remory.evaluation.agent.tasks import Task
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
    names = [*TEXT_CONDITIONS, MEMORY] if with_soft_tokens else TEXT_CONDITIONS
    local = threading.local()

    def play_task(task: Task, server: ModelServer) -> Played:
        # A tokenizer changes its own settings as it encodes, so threads cannot share one.
        if not hasattr(local, "served"):
            renderer = Renderer(copy.deepcopy(served.renderer.tokenizer))
            local.served = replace(served, renderer=renderer)
        conditions = Conditions(task, room, local.served, server, settings, with_soft_tokens)
        episodes = {name: play(task, conditions.start(name), server) for name in names}
        return Played(episodes, *conditions.unusable_summaries)

    return run_all("Tasks", tasks, play_task, server, parallel, reporter)
