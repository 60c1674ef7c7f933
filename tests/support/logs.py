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
CONVERSE = [
    says("user", [{"text": TASK}, {"cachePoint": {"type": "default"}}]),
    says(
        "assistant",
        [
            {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": "SIG"}}},
            {"toolUse": {"toolUseId": "c1", "name": "bash", "input": ARGUMENTS}},
        ],
    ),
    says("user", [{"toolResult": {"toolUseId": "c1", "status": "error", "content": [{"text": OUTPUT}]}}]),
    says("assistant", [{"text": ANSWER}]),
]
SDK_CALL = {"toolCallId": "c1", "toolName": "bash"}
AI_SDK = [
    says("user", TASK),
    says("assistant", [*text(THOUGHT, "reasoning"), {"type": "tool-call", **SDK_CALL, "input": ARGUMENTS}]),
    says("tool", [{"type": "tool-result", **SDK_CALL, "output": {"type": "error-text", "value": OUTPUT}}]),
    says("assistant", ANSWER),
]
STEP = {"type": "step-start"}
UI_CALL = {"type": "tool-bash", "toolCallId": "c1", "input": ARGUMENTS}
AI_SDK_UI = [
    {"id": "1", "role": "user", "parts": text(TASK)},
    {
        "id": "2",
        "role": "assistant",
        "parts": [
            *[STEP, *text(THOUGHT, "reasoning"), UI_CALL | {"state": "output-error", "errorText": OUTPUT}],
            *[STEP, *text(ANSWER)],
        ],
    },
]
INVOCATION = {"state": "result", **SDK_CALL, "args": ARGUMENTS, "result": OUTPUT}
GEMINI_CALL = {"name": "bash", "args": ARGUMENTS}
GEMINI_RESULT = {"functionResponse": {"id": "c1", "name": "bash", "response": {"error": OUTPUT}}}
GEMINI = [
    {"role": "user", "parts": [{"text": TASK}]},
    {
        "role": "model",
        "parts": [{"text": THOUGHT, "thought": True}, {"functionCall": GEMINI_CALL, "thoughtSignature": "SIG"}],
    },
    {"role": "user", "parts": [GEMINI_RESULT]},
    {"role": "model", "parts": [{"text": ANSWER}]},
]
GEMINI_HEADER = {"sessionId": "s", "projectHash": "p"}
GEMINI_CLI = [
    {"id": "1", "type": "user", "content": TASK},
    {
        "id": "2",
        "type": "gemini",
        "content": "",
        "thoughts": [{"subject": "", "description": THOUGHT}],
        "toolCalls": [{"id": "c1", **GEMINI_CALL, "result": [GEMINI_RESULT], "status": "error"}],
    },
    {"id": "3", "type": "info", "content": "Update available"},
    {"id": "4", "type": "gemini", "content": ANSWER},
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
    "converse": {"modelId": "m", "messages": CONVERSE},
    "converse traffic": [
        {"request": {"messages": CONVERSE[:end]}, "response": {"output": {"message": CONVERSE[end]}}} for end in (1, 3)
    ],
    "ai-sdk": AI_SDK,
    "ai-sdk ui": AI_SDK_UI,
    "ai-sdk v4": [OPENAI[0], says("assistant", ANSWER, reasoning=THOUGHT, toolInvocations=[INVOCATION])],
    "gemini": {"history": GEMINI},
    "gemini-cli": GEMINI_HEADER | {"messages": GEMINI_CLI},
    "gemini-cli lines": [
        GEMINI_HEADER,
        GEMINI_CLI[0],
        {"id": "2", "type": "gemini", "content": ""},
        {"$set": {"lastUpdated": "t"}},
        GEMINI_CLI[1],
        {"id": "r", "type": "user", "content": [GEMINI_RESULT]},
        {"id": "4", "type": "gemini", "content": "It does"},
        {"$patch": {"id": "4", "content": [{"text": ANSWER}], "orderIds": ["r", "4"]}},
    ],
    "events wrapped": [{"type": "session_start"}, *({"type": "message", "message": each} for each in ANTHROPIC)],
    "events gemini": [{"type": "turn", "message": each} for each in GEMINI],
    "events typed": [
        {"type": "user", "content": TASK},
        {"type": "assistant", "reasoning": THOUGHT, "tool_calls": [{"id": "c1", **CALL["function"]}]},
        {"type": "tool_result", "tool_call_id": "c1", "content": OUTPUT, "is_error": True},
        {"type": "assistant", "content": ANSWER},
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
