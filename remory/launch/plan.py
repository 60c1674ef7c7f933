"""From the upstream's answers to the settings of the gateway and of the local stack."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import HttpUrl, ValidationError

from remory.errors import InvalidInputError
from remory.launch.models import Cards, ChosenModel, choose_model, what_is_listed
from remory.launch.probe import KeyRefusedError, Probe, RefusedError
from remory.launch.soft_tokens import SoftTokens, decide_soft_tokens
from remory.settings import GatewaySettings, ServiceSettings, load

# Half of the time for which an agent waits by default, so that rules can still step in.
_SUMMARY_TIMEOUT_S = 150

Variables = dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Plan:
    upstream: str
    """Its address, without any secret."""
    model: ChosenModel | None
    soft_tokens: SoftTokens
    variables: Variables
    """What to add to the environment."""


def gateway_settings(upstream: str | None) -> GatewaySettings:
    """Return the gateway's settings, with `--upstream` in place of REMORY_UPSTREAM_URL."""
    if upstream is None:
        return load(GatewaySettings)
    try:
        url = HttpUrl(upstream)
    except ValidationError:
        # The value is not quoted, since it may hold a password.
        raise InvalidInputError("--upstream must be a URL like http://127.0.0.1:8000/v1") from None
    return load(GatewaySettings, upstream_url=url)


def make_plan(settings: GatewaySettings, named: str | None, note: Callable[[str], None]) -> Plan:
    """Ask the upstream what it serves. `note` is told of each shortfall that can be lived with."""
    if settings.upstream_url is None:
        raise InvalidInputError("name the model server with --upstream or REMORY_UPSTREAM_URL")
    probe = Probe(settings)
    model = _find_model(probe, named, settings, note)
    if model and model.context_tokens is None:
        note(
            f"The upstream does not say how long {model.name}'s context is. "
            "Set REMORY_UPSTREAM_CONTEXT_TOKENS, above all if it truncates long prompts."
        )
    soft_tokens = decide_soft_tokens(probe, model, settings)

    variables = {
        "REMORY_UPSTREAM_URL": str(probe.url),
        "REMORY_PROXY_TEXT_ONLY": str(not soft_tokens.are_on).lower(),
        **_unless_set({"REMORY_PROXY_FIND_SESSIONS": "true", "REMORY_PROXY_RECALL_ROUNDS": "4"}),
    }
    if not load(ServiceSettings).is_configured:
        variables["REMORY_WITHOUT_ENGINE"] = str(not soft_tokens.are_on).lower()
        variables |= summary_variables(probe, model, settings)
        if model and not soft_tokens.are_on:
            variables |= _unless_set({"REMORY_ACTOR": model.loaded_from})
    return Plan(upstream=probe.address, model=model, soft_tokens=soft_tokens, variables=variables)


def summary_variables(
    probe: Probe, model: ChosenModel | None, settings: GatewaySettings
) -> Variables:
    """Return the settings with which workers have the upstream write their summaries."""
    variables = {
        "REMORY_SUMMARY_FALLBACK_ON_ERROR": "true",
        "REMORY_SUMMARY_TIMEOUT_S": str(_SUMMARY_TIMEOUT_S),
    }
    # A server that the user has chosen must never get the upstream's key.
    if model is None or os.environ.get("REMORY_SUMMARY_URL"):
        return _unless_set(variables)
    variables["REMORY_SUMMARY_URL"] = str(probe.url)
    variables["REMORY_SUMMARY_MODEL"] = model.name
    variables["REMORY_SUMMARY_THINKING"] = "false"
    if settings.upstream_api_key:
        variables["REMORY_SUMMARY_API_KEY"] = settings.upstream_api_key.get_secret_value()
    if model.context_tokens:
        variables["REMORY_SUMMARY_CONTEXT_TOKENS"] = str(model.context_tokens)
    return _unless_set(variables)


def _find_model(
    probe: Probe, named: str | None, settings: GatewaySettings, note: Callable[[str], None]
) -> ChosenModel | None:
    cards: Cards = []
    try:
        cards = probe.list_models()
    except RefusedError as error:
        # Some keys may complete and not list, which a named model can show.
        if isinstance(error, KeyRefusedError) and not named:
            raise
        note(f"The upstream at {probe.address} gives no list of models: {error}.")

    model = choose_model(cards, named, settings)
    if model is None:
        note(f"Pass --model to choose a model. The upstream lists {what_is_listed(cards)}.")
    elif not model.is_listed:
        _try_unlisted(probe, model.name, cards, note)
    return model


def _try_unlisted(probe: Probe, name: str, cards: Cards, note: Callable[[str], None]) -> None:
    """A listing may leave out a model that works, so only a request can tell."""
    try:
        probe.complete(name)
    except KeyRefusedError:
        raise
    except RefusedError as error:
        if cards:
            raise InvalidInputError(
                f"the upstream does not serve {name} ({error}); it lists {what_is_listed(cards)}"
            ) from None
        note(f"The upstream gives no chat completion with {name}: {error}.")


def _unless_set(defaults: Variables) -> Variables:
    return {name: value for name, value in defaults.items() if not os.environ.get(name)}
