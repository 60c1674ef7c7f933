"""Agents on the real clients, as their own docs write them. Each reads reports until the model stops asking."""

import asyncio
import json
import os

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

import anthropic
import openai

from tests.support.histories import assistant, user
from tests.support.scripted_model import Turn

KEY = "key-of-acme"
SYSTEM = "You are an auditor."
SCHEMA = {"type": "object", "properties": {"step": {"type": "integer"}}, "required": ["step"]}
FUNCTION = {"name": "read_report", "description": "Reads a report.", "parameters": SCHEMA}


def read_report(step: int) -> str:
    """Reads a report."""
    lines = [f"The invoice of account {step} is in the statement of branch {line}." for line in range(12)]
    return "\n".join([f"Report {step} begins.", *lines, f"It was filed under quince{step}x. Report {step} ends."])


def reads_reports(num_reports, then=lambda body: Turn("All read.")):
    """A model that asks for reports two at a time, and thinks before it does."""

    lasts = iter(range(0, num_reports, 2))

    def script(body):
        last = next(lasts, None)
        if last is None:
            return then(body)
        calls = [("read_report", {"step": last + 1}), ("read_report", {"step": last + 2})]
        return Turn("On\u2028we go." if last % 4 else "", calls, f"Next is {last + 1}.")

    return script


def openai_client(url, **options):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, **options)


def anthropic_client(url, **options):
    return anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, **options)


def openai_chat(url, task, streams):
    client = openai_client(url)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": task}]
    request = {"model": "model", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    while True:
        if streams:
            with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(**request).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump(include={"role", "content", "tool_calls"}))
        for call in message.tool_calls:
            report = read_report(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": report})


def openai_responses(url, task, streams):
    client = openai_client(url)
    items = [{"role": "user", "content": task}]
    request = {"model": "model", "instructions": SYSTEM, "input": items, "tools": [{"type": "function", **FUNCTION}]}
    while True:
        if streams:
            with client.responses.stream(**request) as stream:
                response = stream.get_final_response()
        else:
            response = client.responses.create(**request)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items += response.output
        for call in calls:
            report = read_report(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": report})


def anthropic_messages(url, task, streams):
    client = anthropic_client(url)
    messages = [{"role": "user", "content": task}]
    tools = [{"name": "read_report", "description": "Reads a report.", "input_schema": SCHEMA}]
    request = {"model": "model", "max_tokens": 100, "system": SYSTEM, "messages": messages, "tools": tools}
    while True:
        if streams:
            with client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(**request)
        if reply.stop_reason != "tool_use":
            return "".join(block.text for block in reply.content if block.type == "text")
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": read_report(**block.input)}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def agents_sdk(url, task, streams):
    import agents

    agents.set_tracing_disabled(True)

    async def run():
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        model = agents.OpenAIResponsesModel("model", client)
        agent = agents.Agent("Auditor", instructions=SYSTEM, model=model, tools=[agents.function_tool(read_report)])
        if not streams:
            return await agents.Runner.run(agent, task, max_turns=100)
        result = agents.Runner.run_streamed(agent, task, max_turns=100)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(run()).final_output


def pydantic_ai_agent(url, task, streams):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def drain(_, events):
        async for _ in events:
            pass

    async def run():
        model = OpenAIResponsesModel("model", provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))
        agent = Agent(model, instructions=SYSTEM, tools=[read_report])
        return await agent.run(task, event_stream_handler=drain if streams else None)

    return asyncio.run(run()).output


def audit(task, num_steps, secret="", system="You are an auditor."):
    """Runs with one task get the same replies. Only what they are told differs, by their secret."""
    messages = [{"role": "system", "content": system}, user(task)]
    for step in range(num_steps):
        messages += [assistant(f"Next is {step}."), user(f"{secret}\n{read_report(step)}")]
    return messages
