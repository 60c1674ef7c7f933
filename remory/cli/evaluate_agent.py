"""The measures of `remory eval` that drive a model server: `agent` and `research`."""

import json
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remory.cli.options import needs_extra, report, say, stderr
from remory.client.client import Client
from remory.client.memory import stored_memory_of
from remory.errors import ConfigError, InvalidInputError
from remory.evaluation.agent.families import generate_tasks
from remory.evaluation.agent.questions import generate_haystacks
from remory.evaluation.agent.tasks import Task
from remory.hashing import hash_json
from remory.history.messages import Tool
from remory.settings import (
    GatewaySettings,
    LocalSettings,
    ModelSettings,
    RecallSettings,
    WorkerSettings,
    load,
)
from remory.training.reporting import Reporter

if TYPE_CHECKING:
    from remory.engine.served import ServedModel
    from remory.evaluation.agent.episodes import Start
    from remory.evaluation.agent.server import ModelServer

DEFAULT_CASES = 48
_COMPACTION_TIMEOUT_S = 1800
_LEAST_CEILING = 0.5
_NO_MEMORY = "it needs --soft-tokens, a running service and a server that takes embeddings"
_HEADINGS = {
    "success": "Success",
    "repeated_calls": "Repeated calls",
    "repeated_errors": "Repeated errors",
    "tokens": "Agent's tokens",
    "total_tokens": "Total tokens",
}
_FORMATS = {
    "success": ".0%",
    "repeated_calls": ".2f",
    "repeated_errors": ".2f",
    "tokens": ",.0f",
    "total_tokens": ",.0f",
}


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The flags that both measures take."""

    url: str
    model: str
    actor: str | None
    seed: int
    count: int
    max_tokens: int
    parallel: int
    work: Path | None


def measure_agent(
    experiment: Experiment, *, room: int, soft_tokens: bool, plot: Path
) -> dict[str, Any]:
    with needs_extra("proxy"):
        from remory.evaluation.agent.report import summarise_episodes
        from remory.evaluation.agent.run import play_tasks
    with_soft_tokens = _SoftTokens(Client(), experiment.model) if soft_tokens else None
    with _resumable(experiment, "agent", room) as server:
        served = _load_tokenizer(experiment)
        played = play_tasks(
            generate_tasks(experiment.seed, experiment.count, room),
            server,
            served,
            load(WorkerSettings),
            room=room,
            parallel=experiment.parallel,
            reporter=Reporter(stderr),
            with_soft_tokens=with_soft_tokens,
        )
        episodes = (
            {"condition": name, **asdict(episode)}
            for each in played
            for name, episode in each.episodes.items()
        )
        _write_lines(experiment.work, "episodes.jsonl", episodes)

        results = {"model": experiment.model, "seed": experiment.seed, "room": room}
        results |= summarise_episodes(played)
        skipped = {} if soft_tokens else {"memory": _NO_MEMORY}
        if not find_spec("matplotlib"):
            return results | {"skipped": skipped | {"plot": "it needs matplotlib"}, "plot": None}
        from remory.evaluation.agent.plot import plot_conditions

        plot_conditions(results, plot)
        return results | {"skipped": skipped, "plot": str(plot)}


def measure_research(experiment: Experiment) -> dict[str, Any]:
    with needs_extra("proxy"):
        from remory.evaluation.agent.research import ResearchMeasure, summarise_answers
    with _resumable(experiment, "research") as server:
        served = _load_tokenizer(experiment)
        one_at_a_time = threading.Lock()

        def count(text: str) -> int:
            with one_at_a_time:
                return len(served.renderer.encode(text))

        stated = load(WorkerSettings).summary_context_tokens
        measure = ResearchMeasure(
            context_tokens=stated or served.description.context_limit,
            count=count,
            settings=load(RecallSettings),
        )
        haystacks = generate_haystacks(experiment.seed, experiment.count)
        asked, memo_tokens = measure.run(haystacks, server, experiment.parallel, Reporter(stderr))
        answers = (
            {"question": each.question.text, "right": each.question.answer}
            | {method: answer.text for method, answer in each.answers.items()}
            for each in asked
        )
        _write_lines(experiment.work, "answers.jsonl", answers)
    results = {"model": experiment.model, "seed": experiment.seed}
    return results | summarise_answers(asked, memo_tokens)


@contextmanager
def _resumable(experiment: Experiment, *also_depends_on: object) -> Iterator["ModelServer"]:
    """Yield the server. Its replies are kept until the run ends, or for good in `--work`."""
    from remory.evaluation.agent.server import ModelServer, check_url

    check_url(experiment.url)
    name = hash_json([experiment.url, experiment.model, experiment.seed, *also_depends_on])
    folder = experiment.work or load(LocalSettings).cache / "unfinished-evaluations" / name[:16]
    if folder.exists() and not folder.is_dir():
        raise InvalidInputError(f"--work must name a folder, and {folder} is a file")
    key = load(GatewaySettings).upstream_api_key
    yield ModelServer(
        url=experiment.url,
        model=experiment.model,
        replies=folder / "replies",
        max_tokens=experiment.max_tokens,
        api_key=key.get_secret_value() if key else None,
    )
    # The next run may find other weights behind the same name.
    if experiment.work is None:
        shutil.rmtree(folder, ignore_errors=True)


def _load_tokenizer(experiment: Experiment) -> "ServedModel":
    from remory.engine.no_engine import load_without_weights

    served = load_without_weights(load(ModelSettings, actor=experiment.actor or experiment.model))
    if served.why_estimated:
        report(f"Note: budgets are estimated, because {served.why_estimated}. See --actor.")
    return served


def _write_lines(folder: Path | None, name: str, records: Iterable[dict[str, Any]]) -> None:
    if folder is not None:
        (folder / name).write_text("".join(f"{json.dumps(record)}\n" for record in records))


@dataclass(frozen=True)
class _SoftTokens:
    """Has the running service compact a task, in a session that is deleted afterwards."""

    client: Client
    model: str

    def __call__(self, task: Task, tools: list[Tool], budget: int) -> "Start":
        from remory.evaluation.agent.episodes import Start

        session = f"evaluation-{secrets.token_hex(8)}"
        tokens = 0
        try:
            for length in task.compact_at:
                history = task.history[:length]
                job = self.client.compact(
                    session, history, tools=tools, budget=budget, soft_tokens=True
                )
                memory = job.result(_COMPACTION_TIMEOUT_S)
                tokens += stored_memory_of(memory).manifest.compaction_tokens
            if not len(memory.soft_tokens):
                reasons = " ".join(memory.notes.values())
                raise ConfigError(f"the service made no soft tokens. {reasons}")
            messages = memory.apply(task.history).for_vllm(self.model)
        finally:
            self.client.delete(session)
        return Start(messages=messages, compaction_tokens=tokens)


def show_agent(results: dict[str, Any]) -> None:
    conditions = results["conditions"]
    say(f"Means over {results['tasks']} tasks, with a room of {results['room']:,} tokens.\n")
    say(f"{'':<18}" + "".join(f"{heading:>17}" for heading in _HEADINGS.values()))
    for name, row in conditions.items():
        say(f"{name:<18}" + "".join(f"{row[key]:>17{form}}" for key, form in _FORMATS.items()))

    judged = ("success", "repeated_calls", "total_tokens")
    say(f"\nAgainst {results['baseline']}, on the same tasks (95%):\n")
    say(f"{'':<18}" + "".join(f"{_HEADINGS[key]:<30}" for key in judged) + "Verdict")
    for name, row in conditions.items():
        if row["vs_baseline"]:
            cells = (_difference(row["vs_baseline"][key], _FORMATS[key]) for key in judged)
            say(f"{name:<18}" + "".join(f"{cell:<30}" for cell in cells) + row["verdict"])

    say("")
    if conditions["full"]["success"] < _LEAST_CEILING:
        say("This model fails most tasks even with the full history, so the rest says little.")
    for name, row in conditions.items():
        for refusal in row["refusals"][:1]:
            say(f"{name} failed {len(row['refusals'])} tasks because the server {refusal}")
    if results["unusable_summaries"]:
        say(f"{results['unusable_summaries']} of {results['summaries']} summaries were unusable.")
    if results["cut_off_replies"]:
        say(f"{results['cut_off_replies']} of the agent's replies were cut off at --max-tokens.")
    if results["tokens_estimated"]:
        say("The server reported no usage, so tokens are estimates.")
    for name, reason in results["skipped"].items():
        say(f"Skipped {name}: {reason}")
    if results["plot"]:
        say(f"The plot is in {results['plot']}")


def show_research(results: dict[str, Any]) -> None:
    methods = f"{'Research':>10}{'Tokens':>8}{'Search':>8}{'Tokens':>8}"
    say(f"{'':<9}{'Questions':>10}{methods}  Lead (95%)")
    for name in ("one_hop", "two_hop", "all"):
        part = results[name]
        research = f"{part['research']['right']:>10.0%}{part['research']['tokens']:>8,.0f}"
        search = f"{part['search']['right']:>8.0%}{part['search']['tokens']:>8,.0f}"
        lead = _difference(part["lead"], ".0%")
        say(f"{name:<9}{part['questions']:>10}{research}{search}  {lead}")
    say(f"\nThe memos took {results['memo_tokens']:,} tokens more, which later questions share.")


def show_next_call(results: dict[str, Any]) -> None:
    say(f"The right next call's negative log-likelihood, in nats, over {results['tasks']} tasks.\n")
    say(f"{'':<18}{'NLL':>8}  Memory's lead (95%)")
    for name, nll in results["nll"].items():
        lead = results["advantage"].get(name)
        say(f"{name:<18}{nll:>8.2f}  {_difference(lead, '.2f') if lead else ''}")


def _difference(paired: dict[str, Any], form: str) -> str:
    mean = f"{paired['mean']:+{form}}"
    if paired["ci95"] is None:
        return mean
    low, high = paired["ci95"]
    return f"{mean} ({low:+{form}} to {high:+{form}})"
