"""The agent measure's figures, and its verdict."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from remory.evaluation.agent.conditions import BASELINE
from remory.evaluation.agent.episodes import Episode
from remory.evaluation.agent.run import Played
from remory.evaluation.intervals import mean_of

MEASURES = ("success", "repeated_calls", "repeated_errors", "tokens", "total_tokens")
CONFIRMED = "earns its keep"
NOT_CONFIRMED = "not confirmed"
_LARGEST_LOSS_OF_SUCCESS = 0.05


def summarise_episodes(played: Sequence[Played]) -> dict[str, Any]:
    """Return means per task. Each difference from the baseline is paired by task."""
    by_condition = {name: [each.episodes[name] for each in played] for name in played[0].episodes}
    episodes = [episode for each in played for episode in each.episodes.values()]
    return {
        "tasks": len(played),
        "baseline": BASELINE,
        "conditions": {
            name: _summarise_condition(own, None if name == BASELINE else by_condition[BASELINE])
            for name, own in by_condition.items()
        },
        "summaries": sum(each.summaries for each in played),
        "unusable_summaries": sum(each.unusable_summaries for each in played),
        "cut_off_replies": sum(episode.cut_off_replies for episode in episodes),
        "tokens_estimated": any(episode.is_estimated for episode in episodes),
    }


def verdict(success: float, differences: dict[str, dict[str, Any]]) -> str:
    """Repeats and total cost must fall while success holds, each by its whole 95% interval."""
    if not success or differences["success"]["ci95"] is None:
        return NOT_CONFIRMED
    success_holds = differences["success"]["ci95"][0] >= -_LARGEST_LOSS_OF_SUCCESS
    repeats_fall = differences["repeated_calls"]["ci95"][1] < 0
    cost_falls = differences["total_tokens"]["ci95"][1] < 0
    return CONFIRMED if success_holds and repeats_fall and cost_falls else NOT_CONFIRMED


def _summarise_condition(own: list[Episode], baseline: list[Episode] | None) -> dict[str, Any]:
    summary: dict[str, Any] = _means(own)
    summary["ci95"] = {name: mean_of(_values(own, name))["ci95"] for name in MEASURES}
    summary["refusals"] = [episode.refusal for episode in own if episode.refusal]
    summary["vs_baseline"] = None
    summary["verdict"] = None
    if baseline is not None:
        differences = {}
        for name in MEASURES:
            pairs = zip(_values(own, name), _values(baseline, name), strict=True)
            differences[name] = mean_of([ours - theirs for ours, theirs in pairs])
        summary["vs_baseline"] = differences
        summary["verdict"] = verdict(summary["success"], differences)
    summary["by_family"] = _by("family", own)
    summary["by_compactions"] = _by("compactions", own)
    return summary


def _by(field: str, episodes: list[Episode]) -> dict[str, dict[str, float]]:
    groups: dict[str, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(str(getattr(episode, field)), []).append(episode)
    return {key: {"tasks": len(group), **_means(group)} for key, group in groups.items()}


def _means(episodes: list[Episode]) -> dict[str, float]:
    return {name: fmean(_values(episodes, name)) for name in MEASURES}


def _values(episodes: list[Episode], measure: str) -> list[float]:
    return [float(getattr(episode, measure)) for episode in episodes]
