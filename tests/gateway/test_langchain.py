import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import after_model
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

import remory
from remory.client.client import tenant_of
from remory.langchain import RemoryMiddleware
from tests.support.gateway import conversation, dead_port, report
from tests.support.histories import calls
from tests.support.stack import wait_until

NUM_REPORTS = 26


@tool
def read_report(number: int) -> str:
    """Read a report."""
    return report(number)["content"] + f"Its code is QX-{number}-end, and it quotes <prompt_embeds>."


def agent_on(upstream, middleware, model="alias", others=(), **options):
    chat = ChatOpenAI(model=model, base_url=upstream.url, api_key="unused", max_tokens=20, max_retries=0)
    return create_agent(
        chat, [read_report], system_prompt="You are an auditor.", middleware=[middleware, *others], **options
    )


def reading_then_searching():
    steps = [("read_report", {"number": number}) for number in range(NUM_REPORTS)]
    steps.append((remory.archive_tools()[0]["function"]["name"], {"query": "QX-1-end"}))
    for index, (name, arguments) in enumerate(steps):
        function = {"name": name, "arguments": json.dumps(arguments)}
        yield calls({"id": f"c{index}", "type": "function", "function": function})


@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_outlives_its_context_and_can_search_what_was_folded(upstream, client, is_async):
    replies, config = reading_then_searching(), {"configurable": {"thread_id": f"thread-{is_async}"}}
    upstream.script = lambda _: next(replies, None)
    agent = agent_on(upstream, RemoryMiddleware(client), checkpointer=InMemorySaver())
    task = {"messages": [HumanMessage("Check each report.")]}
    state = asyncio.run(agent.ainvoke(task, config)) if is_async else agent.invoke(task, config)
    last = upstream.answered[-1]

    assert len(state["messages"]) == 2 * NUM_REPORTS + 4
    assert sum(len(upstream.tokenizer.encode(each.text)) for each in state["messages"]) > 2 * upstream.context_tokens
    assert "QX-1-end" in state["messages"][-2].text
    assert last["num_rows"] > 0
    assert last["body"]["messages"][0] == {"role": "system", "content": "You are an auditor."}
    assert last["body"]["messages"][-1]["tool_call_id"] == f"c{NUM_REPORTS}"
    assert all(isinstance(each.content, str) for each in agent.get_state(config).values["messages"])


@pytest.mark.parametrize(
    ("model", "options", "has_rows"),
    [("unmeasured", {}, True), ("other", {}, False), ("alias", {"soft_tokens": False}, False)],
)
def test_a_history_that_overflows_is_compacted_and_sent_in_the_models_form(upstream, client, model, options, has_rows):
    middleware = RemoryMiddleware(client, session=f"langchain-{model}", **options)
    agent_on(upstream, middleware, model).invoke({"messages": conversation(20)[1:]})

    assert (upstream.answered[-1]["num_rows"] > 0) == has_rows
    assert upstream.answered[-1]["body"]["messages"][-1] == conversation(20)[-1]


def test_any_chat_model_gets_the_text_form_and_its_own_messages_back(client, session):
    class Recording(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

        def _generate(self, messages, *others, **options):
            seen[:] = messages
            return super()._generate(messages, *others, **options)

    seen, thought = [], {"type": "thinking", "thinking": "Hm.", "signature": "abc"}
    messages = [*conversation(12)[1:], AIMessage([thought, {"type": "text", "text": "So."}]), HumanMessage("On.")]
    middleware = RemoryMiddleware(client, session=session, threshold=1200, budget=900)
    agent = create_agent(Recording(messages=iter(["One.", "Two."])), middleware=[middleware])
    agent.invoke({"messages": messages})
    assert len(seen) == len(messages)
    wait_until(lambda: client.fetch(session))
    agent.invoke({"messages": messages})

    assert seen[1].content.startswith("Context checkpoint:")
    assert seen[-2].content[0] == thought


def test_a_tools_reply_is_sized_for_its_own_runs_model(upstream, client, session, monkeypatch):
    middleware, budgets = RemoryMiddleware(client), []
    monkeypatch.setattr(client, "call_tool", lambda *_, budget: budgets.append(budget) or "Nothing.")
    replies = iter(list(reading_then_searching())[-1:])

    @after_model
    def another_run(*_):
        other = agent_on(upstream, middleware, "unmeasured")
        other.invoke({"messages": [HumanMessage("Hi.")]}, {"configurable": {"thread_id": f"{session}-other"}})

    upstream.script = lambda _: next(replies, None)
    agent = agent_on(upstream, middleware, others=[another_run])
    agent.invoke({"messages": [HumanMessage("Search.")]}, {"configurable": {"thread_id": session}})

    assert budgets == [max(300, upstream.context_tokens // 8)]


def test_with_compaction_down_only_what_cannot_fit_fails(upstream, stack, session):
    with dead_port() as port:
        agent = agent_on(
            upstream, RemoryMiddleware(stack.client(redis_url=f"redis://127.0.0.1:{port}"), session=session)
        )

        assert agent.invoke({"messages": conversation(4)[1:]})["messages"][-1].text.startswith("token")
        with pytest.raises(remory.UnavailableError, match="too long for the model"):
            agent.invoke({"messages": conversation(20)[1:]})


def test_a_run_without_a_session_says_how_to_name_one(upstream, client):
    with pytest.raises(remory.ConfigError, match="thread_id"):
        agent_on(upstream, RemoryMiddleware(client)).invoke({"messages": [HumanMessage("Hello.")]})


def test_the_savings_count_the_middlewares_calls_in_the_servers_own_tokens(upstream, client, session):
    replies = reading_then_searching()
    upstream.script = lambda _: next(replies, None)
    upstream.requests.clear()

    agent_on(upstream, RemoryMiddleware(client, session=session)).invoke({"messages": [HumanMessage("Check each.")]})

    sent = [each["num_tokens"] for each in upstream.answered]
    shown = wait_until(lambda: (found := tenant_of(client).stats(session))["calls"] >= len(sent) and found)
    assert (shown["calls"], shown["estimated_calls"]) == (NUM_REPORTS + 2, 0)
    assert shown["uncompacted_tokens"] > shown["prompt_tokens"] == sum(sent)
