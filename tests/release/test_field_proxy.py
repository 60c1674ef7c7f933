"""The faults that people reported against a compacting proxy, with the tokenizers that they name."""

import json

import pytest
from transformers import AutoTokenizer

from remory.engine.checkpoint_names import starter_revision
from remory.history.messages import calls_of, text_of
from remory.settings import DEFAULT_ACTOR
from tests.support.gateway import serving
from tests.support.paths import DATA
from tests.support.scripted_model import CHAT, Upstream
from tests.support.stack import Stack, wait_until

EXPECTED = json.loads((DATA / "field" / "expected.json").read_text())
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("field") / "home", without_engine=True, actor=DEFAULT_ACTOR)
    with stack.stopped_afterwards(), Upstream([CHAT], context_tokens=3000).running() as upstream:
        stack.run("up")
        with serving(**stack.connection, upstream_url=upstream.url, proxy_text_only=True) as gateway:
            yield gateway, upstream, stack.client(tenant="acme")


def counting_with(name, revision=None):
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)

    def tokens_of(message):
        text = text_of(message) + "".join(call.name + call.arguments for call in calls_of(message))
        return len(tokenizer.encode(text, verbose=False)) + 4

    return lambda body: sum(map(tokens_of, body["messages"]))


def test_a_system_prompt_that_changes_makes_no_more_versions_than_one_that_does_not(proxy):
    gateway, upstream, client = proxy
    name = "changing-system-prompt.json"
    system, *rest = json.loads((DATA / "field" / name).read_text())["messages"]
    upstream.count = counting_with(DEFAULT_ACTOR, starter_revision())

    for number in range(12):
        now = system | {"content": system["content"].replace("{n}", str(number))}
        gateway.openai(name).chat.completions.create(model="model", messages=[now, *rest[: 41 + 4 * number]])
        assert upstream.answered[-1]["messages"][0] == now

    assert wait_until(lambda: client.fetch(name)).version <= EXPECTED[name]["most_versions"]


def test_a_chinese_system_prompt_that_the_actor_counts_as_the_whole_window_is_served(proxy):
    gateway, upstream, _ = proxy
    name = "zh-long-policy.json"
    messages = json.loads((DATA / "field" / name).read_text())["messages"]
    upstream.count = counting_with(MULTILINGUAL)

    reply = gateway.http().post(
        "/v1/chat/completions", json={"model": "model", "messages": messages}, headers={"X-Remory-Session": name}
    )

    assert upstream.count({"messages": messages}) > upstream.context_tokens
    assert reply.status_code == EXPECTED[name]["status"]
    assert upstream.answered[-1]["messages"][0] == messages[0]
