"""One made-up run, as each format logs it: a task, a command that fails with exit code 2, and an answer."""

import json

TASK, THOUGHT, OUTPUT, ANSWER = "Build it.", "Try make.", "No rule for docs", "It does not build."
ARGUMENTS = {"command": "make docs"}
WRITTEN = json.dumps(ARGUMENTS)
CALL = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": WRITTEN}}
TOOL_USE = {"type": "tool_use", "id": "c1", "name": "bash", "input": ARGUMENTS}
THINKING = {"type": "thinking", "thinking": THOUGHT}


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(words, kind="text"):
    return [{"type": kind, "text": words}]


def tool_result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def claude(uuid, parent, role, content, message_id=None, **fields):
    return {"type": role, "uuid": uuid, "parentUuid": parent, "message": says(role, content, id=message_id), **fields}


def pi(entry_id, parent, message):
    return {"type": "message", "id": entry_id, "parentId": parent, "message": message}


def rollout(*items):
    return [{"type": "response_item", "payload": item} for item in items]


def event(kind, source="agent", **fields):
    return {"kind": kind, "source": source, **fields}


ANTHROPIC = [
    says("user", TASK),
    says("assistant", [THINKING, TOOL_USE]),
    says("user", [tool_result("c1", text(OUTPUT), is_error=True)]),
    says("assistant", text(ANSWER)),
]
RESPONSES = [
    says("user", text(TASK, "input_text"), type="message"),
    {"type": "reasoning", "summary": text(THOUGHT, "summary_text"), "encrypted_content": "gAAA"},
    {"type": "function_call", "call_id": "c1", "name": "bash", "arguments": WRITTEN},
    {"type": "function_call_output", "call_id": "c1", "output": f"Exit code: 2\nWall time: 1 s\nOutput:\n{OUTPUT}"},
    says("assistant", text(ANSWER, "output_text"), type="message"),
]
LANGCHAIN = [
    {"type": "human", "content": TASK},
    {"type": "ai", "content": [THINKING, TOOL_USE], "tool_calls": [{"id": "c1", "name": "bash", "args": ARGUMENTS}]},
    {"type": "tool", "content": OUTPUT, "tool_call_id": "c1", "status": "error"},
    {"type": "ai", "content": ANSWER},
]
OPENAI = [
    says("user", TASK),
    says("assistant", None, tool_calls=[CALL], reasoning_content=THOUGHT),
    says("tool", OUTPUT, tool_call_id="c1"),
    says("assistant", ANSWER),
]
_CLASSES = {"human": "HumanMessage", "ai": "AIMessage", "tool": "ToolMessage"}

# The part of each name before a space is the format's.
LOGS = {
    "openai-chat": {"messages": OPENAI[:-1], "response": {"choices": [{"message": OPENAI[-1]}]}},
    "openai-chat legacy": [
        OPENAI[0],
        says("assistant", None, function_call=CALL["function"]),
        says("function", OUTPUT, name="bash"),
        OPENAI[3],
    ],
    "openai-chat traffic": [
        {"request": {"messages": OPENAI[:end]}, "response": {"choices": [{"message": OPENAI[end]}]}} for end in (1, 3)
    ],
    "anthropic": {"model": "m", "messages": ANTHROPIC},
    "anthropic traffic": [{"request": {"messages": ANTHROPIC[:end]}, "response": ANTHROPIC[end]} for end in (1, 3)],
    "responses": {"model": "m", "input": RESPONSES},
    "responses traffic": [
        {"request": {"input": TASK}, "response": {"output": RESPONSES[1:3]}},
        {"request": {"input": RESPONSES[3:4], "previous_response_id": "r1"}, "response": {"output": RESPONSES[4:]}},
    ],
    "codex": [{"type": "session_meta", "payload": {"id": "s"}}, *rollout(*RESPONSES)],
    "codex early": [{"id": "s", "timestamp": "t", "instructions": None}, {"record_type": "state"}, *RESPONSES],
    "langchain": {"values": {"messages": LANGCHAIN}},
    "langchain to_dict": [{"type": each["type"], "data": each} for each in LANGCHAIN],
    "langchain dumpd": [
        {"lc": 1, "type": "constructor", "id": ["langchain", _CLASSES[each["type"]]], "kwargs": each}
        for each in LANGCHAIN
    ],
    "claude-code": [
        {"type": "file-history-snapshot"},
        claude("1", None, "user", TASK),
        claude("2", "1", "assistant", [THINKING], "m1"),
        claude("3", "2", "assistant", [TOOL_USE], "m1"),
        claude("4", "gone", "user", [tool_result("c1", f"Exit code 2\n{OUTPUT}", is_error=True)]),
        claude("5", "4", "assistant", text(ANSWER), "m2"),
    ],
    "pi": [
        {"type": "session", "id": "s"},
        pi("1", None, says("user", TASK)),
        pi("2", "1", says("assistant", [THINKING, {"type": "toolCall", "id": "c1", **CALL["function"]}])),
        pi("3", "2", says("toolResult", text(f"{OUTPUT}\nCommand exited with code 2"), toolCallId="c1", isError=True)),
        pi("4", "3", says("assistant", text(ANSWER))),
    ],
    "swe-agent": {
        "history": [
            says("user", TASK, message_type="observation"),
            says("assistant", "", tool_calls=[CALL], thinking_blocks=[THINKING]),
            says("tool", text(OUTPUT), tool_call_ids=["c1"]),
            says("assistant", ANSWER),
        ]
    },
    "mini-swe-agent": {
        "trajectory_format": "mini-swe-agent-1.1",
        "messages": [*OPENAI[:2], OPENAI[2] | {"extra": {"returncode": 2.0}}, OPENAI[3]],
    },
    "openhands v0": [
        {"id": 1, "source": "user", "action": "message", "args": {"content": TASK}},
        {
            "id": 2,
            "source": "agent",
            "action": "run",
            "args": {"command": "translated"},
            "tool_call_metadata": {
                "function_name": "bash",
                "tool_call_id": "c1",
                "model_response": {"id": "r1", "choices": [{"message": OPENAI[1]}]},
            },
        },
        {"id": 3, "cause": 2, "observation": "run", "content": OUTPUT, "extras": {"metadata": {"exit_code": 2}}},
        {"id": 4, "source": "agent", "action": "message", "args": {"content": ANSWER}},
    ],
    "openhands sdk": [
        event("MessageEvent", "user", llm_message=says("user", text(TASK))),
        event("ActionEvent", reasoning_content=THOUGHT, tool_name="bash", tool_call_id="c1", tool_call=CALL),
        event("ObservationEvent", tool_call_id="c1", observation={"content": text(OUTPUT), "exit_code": 2}),
        event("MessageEvent", llm_message=says("assistant", text(ANSWER))),
    ],
    "atif": {
        "schema_version": "ATIF-v1.6",
        "steps": [
            {"source": "user", "message": text(TASK)},
            {
                "source": "agent",
                "reasoning_content": THOUGHT,
                "tool_calls": [{"tool_call_id": "c1", "function_name": "bash", "arguments": ARGUMENTS}],
                "observation": {"results": [{"source_call_id": "c1", "content": OUTPUT}]},
            },
            {"source": "agent", "message": ANSWER},
        ],
    },
    "tau2": {
        "simulations": [
            {
                "messages": [
                    OPENAI[0],
                    says("assistant", None, tool_calls=[{"id": "c1", "name": "bash", "arguments": ARGUMENTS}]),
                    says("tool", OUTPUT, id="c1", requestor="assistant", error=True),
                    OPENAI[3],
                ]
            }
        ]
    },
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": TASK},
            {"from": "function_call", "value": json.dumps({"name": "bash", "arguments": ARGUMENTS})},
            {"from": "observation", "value": OUTPUT},
            {"from": "gpt", "value": ANSWER},
        ]
    },
}
