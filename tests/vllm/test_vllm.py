"""SmolLM2 and the starter checkpoint, against a real vLLM server. `-rP` shows the figures."""

import httpx
import openai
import pytest
import torch
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langsmith import tracing_context

from remory.client.memory import stored_memory_of
from remory.langchain import RemoryMiddleware
from remory.settings import DEFAULT_ACTOR
from tests.support.agents import anthropic_client, openai_client
from tests.support.gateway import conversation, report, serving
from tests.support.histories import assistant, user
from tests.support.paths import read_sample

pytestmark = pytest.mark.vllm

CONTEXT_TOKENS = 2048
GREEDY = {"temperature": 0, "logprobs": True, "top_logprobs": 5, "extra_body": {"return_tokens_as_token_ids": True}}


def largest_difference(actor, context, completion, soft_tokens=True):
    """Between vLLM's logprobs and Transformers', over the five likeliest tokens at each step of the reply."""
    model, tokenizer = actor
    steps = completion.choices[0].logprobs.content
    reply = torch.tensor([[_id_of(step) for step in steps]])
    with torch.no_grad():
        prompt = context.for_transformers(model, tokenizer, soft_tokens=soft_tokens)["inputs_embeds"]
        inputs = torch.cat([prompt, model.get_input_embeddings()(reply)[:, :-1]], dim=1)
        logprobs = model(inputs_embeds=inputs, logits_to_keep=len(steps)).logits[0].log_softmax(-1)
    pairs = zip(steps, logprobs, strict=True)
    return max(abs(each.logprob - float(ours[_id_of(each)])) for step, ours in pairs for each in step.top_logprobs)


def _id_of(choice):
    return int(choice.token.removeprefix("token_id:"))


def test_vllm_reads_a_memory_as_transformers_does(vllm_url, stack, actor):
    messages, tools = read_sample()
    memory = stack.client().compact("sample", messages, tools=tools, budget=1600).result(900)
    context, num_rows = memory.apply(messages), len(memory.soft_tokens)
    request = {"model": DEFAULT_ACTOR, "messages": context.for_vllm(DEFAULT_ACTOR), "tools": tools}
    ids = httpx.post(f"{vllm_url.removesuffix('/v1')}/tokenize", json=request, timeout=120).json()["tokens"]
    wanted, start = stored_memory_of(memory).resume_prompt(context.messages, actor[1], num_rows)
    completion = openai.OpenAI(base_url=vllm_url, api_key="unused").chat.completions.create(
        **request, max_tokens=16, **GREEDY
    )
    difference, without = (largest_difference(actor, context, completion, each) for each in (True, False))
    print(f"{len(ids)} positions, {num_rows} soft: logprobs differ by {difference:.1e}; by {without:.2f} without them")

    assert num_rows > 0
    assert ids == [*wanted[:start], *[ids[start]] * num_rows, *wanted[start + num_rows :]]
    assert difference < 1e-3 < without


def test_the_openai_client_goes_to_three_times_the_context_through_the_proxy(vllm_url, stack, actor):
    messages, sizes = conversation(0), []

    def history_tokens():
        return len(actor[1].apply_chat_template(messages, return_dict=False))

    with serving(**stack.connection, upstream_url=vllm_url) as gateway, gateway.openai("long") as agent:
        assert agent.models.list().data[0].max_model_len == CONTEXT_TOKENS
        while history_tokens() <= 3 * CONTEXT_TOKENS:
            messages.append(report(len(messages), lines=20))
            raw = agent.chat.completions.with_raw_response.create(
                model=DEFAULT_ACTOR, messages=messages, max_tokens=8, **GREEDY
            )
            sizes.append(raw.parse().usage.prompt_tokens)
            messages.append(assistant(raw.parse().choices[0].message.content))
        later = [*messages, user("What does <prompt_embeds> mean?")]
        streamed = list(agent.chat.completions.create(model=DEFAULT_ACTOR, messages=later, max_tokens=4, stream=True))
        waits = gateway.count("waited")

    version, num_rows = int(raw.headers["X-Remory-Version"]), int(raw.headers["X-Remory-Soft-Tokens"])
    context = stack.client(tenant="acme").fetch("long", version=version).apply(messages[:-1])
    difference = largest_difference(actor, context, raw.parse())
    print(
        f"{len(sizes)} calls to {history_tokens()} tokens; longest prompt {max(sizes)}; version {version} with "
        f"{num_rows} soft tokens; {waits:.0f} calls waited; the last reply's logprobs differ by {difference:.1e}"
    )
    assert num_rows > 0
    assert difference < 1e-3
    assert streamed[-1].choices[0].finish_reason


def test_langchain_recovers_from_vllms_refusal_and_sends_soft_tokens(vllm_url, stack):
    sent, client = [], stack.client()
    http = httpx.Client(
        event_hooks={"response": [lambda reply: sent.append((reply.status_code, reply.request.content))]}
    )
    model = ChatOpenAI(model=DEFAULT_ACTOR, base_url=vllm_url, api_key="unused", max_tokens=8, http_client=http)
    agent = create_agent(model, middleware=[RemoryMiddleware(client, session="langchain", wait_s=900)])
    with tracing_context(enabled=False):
        agent.invoke({"messages": conversation(17)})

    assert [(status, b'"prompt_embeds"' in body) for status, body in sent if body] == [(400, False), (200, True)]


def by_responses(gateway, messages, streams):
    """The reply's text, the prompt's length, and the reply's headers."""
    request = {"model": DEFAULT_ACTOR, "input": messages, "max_output_tokens": 8, "temperature": 0, "stream": streams}
    raw = openai_client(gateway.url).responses.with_raw_response.create(**request)
    response = list(raw.parse())[-1].response if streams else raw.parse()
    return response.output_text, response.usage.input_tokens, raw.headers


def by_messages(gateway, messages, streams):
    request = {"model": DEFAULT_ACTOR, "system": messages[0]["content"], "messages": messages[1:], "max_tokens": 8}
    client = anthropic_client(gateway.url)
    if streams:
        with client.messages.stream(**request) as stream:
            reply = stream.get_final_message()
            headers = stream.response.headers
    else:
        raw = client.messages.with_raw_response.create(**request)
        reply = raw.parse()
        headers = raw.headers
    tokens = reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0)
    return "".join(block.text for block in reply.content), tokens, headers


@pytest.mark.parametrize("text_only", [False, True])
@pytest.mark.parametrize("ask", [by_responses, by_messages])
def test_responses_and_messages_go_to_three_times_the_context_with_no_header(vllm_url, stack, actor, ask, text_only):
    """With text only they stay on vLLM's own routes. Soft tokens take them over to chat completions."""
    messages = conversation(0, task=f"Check each report {ask.__name__}, {text_only}.")
    settings = {"upstream_url": vllm_url, "proxy_find_sessions": True, "proxy_text_only": text_only}
    sizes = []
    sessions = set()

    with serving(**stack.connection, **settings) as gateway:
        while len(actor[1].apply_chat_template(messages, return_dict=False)) <= 3 * CONTEXT_TOKENS:
            messages.append(report(len(messages), lines=30))
            text, size, headers = ask(gateway, messages, streams=len(sizes) % 2 == 1)
            assert text
            sizes.append(size)
            sessions.add(headers["X-Remory-Session"])
            messages.append(assistant(text))

    version = int(headers["X-Remory-Version"])
    num_rows = int(headers["X-Remory-Soft-Tokens"])
    print(f"{len(sizes)} calls; longest prompt {max(sizes)}; version {version}, {num_rows} soft tokens")
    assert (len(sessions), num_rows == 0) == (1, text_only)
