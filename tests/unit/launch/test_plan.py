"""What `remory proxy` makes of an upstream, before it starts anything."""

import json
import socket

import pytest

import remory
from remory.launch import soft_tokens
from remory.launch.plan import gateway_settings, make_plan
from remory.settings import DEFAULT_ACTOR
from tests.support.upstream import Upstream, error

KEY = "EXAMPLE-not-real-51c0ffee"
QWEN = {"id": "qwen", "root": "Example/Qwen", "max_model_len": 4096}
STARTERS_ACTOR = {"id": "smol", "root": DEFAULT_ACTOR, "max_model_len": 2048}


def plan_for(cards, model=None, **options):
    """Return the plan, and all that was said while it was made."""
    said = []
    with Upstream(cards, **options).running() as upstream:
        return make_plan(gateway_settings(upstream.url), model, said.append), "\n".join(said)


def test_the_only_model_writes_the_summaries_and_lends_its_tokenizer(monkeypatch):
    monkeypatch.setenv("REMORY_UPSTREAM_API_KEY", KEY)

    plan, said = plan_for([QWEN], key=KEY)

    assert said == ""
    assert {name.removeprefix("REMORY_"): value for name, value in plan.variables.items()} == {
        "UPSTREAM_URL": plan.upstream,
        "PROXY_TEXT_ONLY": "true",
        "PROXY_FIND_SESSIONS": "true",
        "PROXY_RECALL_ROUNDS": "4",
        "WITHOUT_ENGINE": "true",
        "ACTOR": "Example/Qwen",
        "SUMMARY_URL": plan.upstream,
        "SUMMARY_MODEL": "qwen",
        "SUMMARY_API_KEY": KEY,
        "SUMMARY_CONTEXT_TOKENS": "4096",
        "SUMMARY_THINKING": "false",
        "SUMMARY_FALLBACK_ON_ERROR": "true",
        "SUMMARY_TIMEOUT_S": "150",
    }


def test_the_users_own_settings_stand(monkeypatch):
    own = {"REMORY_PROXY_FIND_SESSIONS": "false", "REMORY_PROXY_RECALL_ROUNDS": "0", "REMORY_ACTOR": "Example/Copy"}
    for name, value in own.items():
        monkeypatch.setenv(name, value)

    assert plan_for([QWEN])[0].variables.keys() & own.keys() == set()


def test_another_summary_server_never_gets_the_upstreams_key(monkeypatch):
    monkeypatch.setenv("REMORY_UPSTREAM_API_KEY", KEY)
    monkeypatch.setenv("REMORY_SUMMARY_URL", "http://127.0.0.1:1/v1")

    plan, _ = plan_for([QWEN])

    assert KEY not in plan.variables.values()
    assert "REMORY_SUMMARY_MODEL" not in plan.variables


def test_aliases_and_adapters_are_one_model():
    cards = [{"id": "tuned", "root": "/adapters/tuned", "parent": "qwen"}, QWEN, QWEN | {"id": "alias"}]

    assert plan_for(cards)[0].model.name == "qwen"


@pytest.mark.parametrize(
    ("cards", "listed"),
    [([{"id": f"m{number}"} for number in range(80)], "m4 and 75 more"), ([], "no models"), (None, "no models")],
    ids=["many", "none", "no listing"],
)
def test_no_model_is_guessed_and_a_named_one_is_used(cards, listed):
    unnamed, said = plan_for(cards)
    named, said_of_named = plan_for(cards, "m7")

    assert unnamed.model is None
    assert "REMORY_SUMMARY_URL" not in unnamed.variables
    assert "Pass --model" in said
    assert listed in said
    assert named.variables["REMORY_SUMMARY_MODEL"] == "m7"
    assert "REMORY_UPSTREAM_CONTEXT_TOKENS" in said_of_named


def test_a_misspelt_model_is_refused_with_the_names_that_exist():
    with pytest.raises(remory.InvalidInputError, match=r"does not serve qwem .* it lists qwen"):
        plan_for([QWEN], "qwem")


@pytest.mark.parametrize("model", [None, "qwen"])
@pytest.mark.parametrize(("given", "fault"), [("", "wants a key"), (KEY, "refused the key")])
def test_a_missing_or_wrong_key_is_named_and_not_quoted(monkeypatch, model, given, fault):
    monkeypatch.setenv("REMORY_UPSTREAM_API_KEY", given)

    with pytest.raises(remory.ConfigError, match=f"{fault}.* REMORY_UPSTREAM_API_KEY") as caught:
        plan_for([QWEN], model, key="another")

    assert KEY not in str(caught.value)


def test_an_upstream_that_is_down_is_named_without_the_secrets_in_its_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(remory.UnavailableError, match=f"at http://{address}/v1 did not answer") as caught:
            make_plan(gateway_settings(f"http://me:{KEY}@{address}?key={KEY}"), None, print)

    assert KEY not in str(caught.value)


@pytest.mark.parametrize("given", [None, "localhost:8000", "ftp://127.0.0.1"])
def test_a_missing_or_malformed_address_is_bad_input(given):
    with pytest.raises(remory.InvalidInputError, match="--upstream"):
        make_plan(gateway_settings(given), None, print)


def test_soft_tokens_turn_on_for_a_checkpoints_actor_that_reads_embeddings():
    plan, _ = plan_for([STARTERS_ACTOR], embeddings="read")

    assert plan.soft_tokens.are_on
    assert (plan.variables["REMORY_PROXY_TEXT_ONLY"], plan.variables["REMORY_WITHOUT_ENGINE"]) == ("false", "false")
    assert "REMORY_ACTOR" not in plan.variables


@pytest.mark.parametrize(
    ("card", "embeddings", "setting", "reason"),
    [
        (QWEN, "read", {}, "no checkpoint for qwen"),
        (STARTERS_ACTOR, "refused", {}, "Unknown part type"),
        (STARTERS_ACTOR, "ignored", {}, "it ignores them"),
        (STARTERS_ACTOR, "read", {"REMORY_PROXY_TEXT_ONLY": "true"}, "REMORY_PROXY_TEXT_ONLY"),
        (STARTERS_ACTOR, "read", {"REMORY_SOFT_TOKENS": "false"}, "REMORY_SOFT_TOKENS"),
        (STARTERS_ACTOR, "read", {"REMORY_WITHOUT_ENGINE": "true"}, "REMORY_WITHOUT_ENGINE"),
        (STARTERS_ACTOR, "read", {"REMORY_ACTOR": "Example/Qwen"}, "no checkpoint for Example/Qwen"),
    ],
)
def test_otherwise_one_line_says_why_they_are_off(monkeypatch, card, embeddings, setting, reason):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)

    plan, _ = plan_for([card], embeddings=embeddings)

    assert reason in plan.soft_tokens.reason
    assert "\n" not in plan.soft_tokens.reason
    assert (plan.variables["REMORY_PROXY_TEXT_ONLY"], plan.variables["REMORY_WITHOUT_ENGINE"]) == ("true", "true")


def test_a_light_install_is_told_which_extra_gives_soft_tokens(monkeypatch):
    monkeypatch.setattr(soft_tokens, "missing_package", lambda _: "torch")

    assert "remory-service[local]" in plan_for([STARTERS_ACTOR], embeddings="read")[0].soft_tokens.reason


def test_a_checkpoint_of_the_users_is_matched_by_its_config_alone(monkeypatch, tmp_path):
    config = {"target_model": "Example/Qwen", "compressor": {"target_hidden_size": 32}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("REMORY_CHECKPOINT", str(tmp_path))

    def decision(card):
        return plan_for([card], embeddings="read", width=32)[0].soft_tokens

    assert decision(QWEN).are_on
    assert "REMORY_UPSTREAM_ACTOR_NAMES" in decision({"id": "alias"}).reason
    monkeypatch.setenv("REMORY_UPSTREAM_ACTOR_NAMES", '["alias"]')
    assert decision({"id": "alias"}).are_on
    (tmp_path / "config.json").write_text("[]")
    with pytest.raises(remory.ConfigError, match="is no checkpoint"):
        decision(QWEN)


def test_a_key_that_the_upstream_quotes_is_masked(monkeypatch):
    monkeypatch.setenv("REMORY_UPSTREAM_API_KEY", KEY)
    said = []

    with Upstream(None).running() as upstream:
        upstream.fault = lambda _: error(400, f"No credit is left on {KEY}.")
        make_plan(gateway_settings(upstream.url), "qwen", said.append)

    assert any("No credit is left on [masked]." in line for line in said)
