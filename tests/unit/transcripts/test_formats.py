import copy
import json
from contextlib import suppress

import pytest

from remory.errors import InvalidInputError
from remory.history.checks import check_messages
from remory.history.messages import calls_of, text_of
from remory.transcripts.files import read_transcript
from tests.support import logs
from tests.support.logs import LOGS, claude, event, pi, rollout, says, text, tool_result

KNOWS_EXIT_CODES = ("responses", "codex", "claude-code", "pi", "mini-swe-agent", "openhands")
FLAGS_ERRORS = ("anthropic", "langchain", "claude-code", "pi", "tau2")
FLAGS_ERRORS += ("converse", "ai-sdk", "gemini", "gemini-cli", "events")
WITHOUT_FLAGS = ("ai-sdk v4",)
WITHOUT_THINKING = ("openai-chat legacy", "tau2", "sharegpt")


@pytest.fixture
def read(tmp_path):
    def read(log, conversation=None, as_lines=False):
        (tmp_path / "log").write_text("\n".join(map(json.dumps, log)) if as_lines else json.dumps(log))
        return read_transcript(tmp_path / "log", conversation)

    return read


def turns(transcript):
    return [(message.get("origin", message["role"]), text_of(message)) for message in transcript.messages]


def words(transcript):
    return [text_of(message) for message in transcript.messages]


@pytest.mark.parametrize("name", LOGS)
def test_every_format_gives_the_same_run(read, name):
    transcript = read(LOGS[name])
    kind = name.split()[0]
    task, reply, result, answer = transcript.messages

    assert (transcript.format, transcript.warnings, transcript.conversations) == (kind, [], 1)
    assert (task["role"], text_of(task), task.get("origin")) == ("user", logs.TASK, None)
    assert calls_of(reply) == [(result["tool_call_id"], "bash", logs.WRITTEN)]
    assert reply.get("reasoning_content") == (None if name in WITHOUT_THINKING else logs.THOUGHT)
    assert (result["role"], logs.OUTPUT in result["content"]) == ("tool", True)
    assert result.get("exit_code") == (2 if kind in KNOWS_EXIT_CODES else None)
    assert result.get("is_error") == (True if kind in FLAGS_ERRORS and name not in WITHOUT_FLAGS else None)
    assert (answer["role"], text_of(answer)) == ("assistant", logs.ANSWER)
    assert check_messages(transcript.messages) == transcript.messages


@pytest.mark.parametrize("name", [name for name, log in LOGS.items() if isinstance(log, list)])
def test_records_read_the_same_as_a_list_and_one_to_a_line(read, name):
    assert read(LOGS[name], as_lines=True) == read(LOGS[name])


def damaged(log):
    """Copies of the log in which one value, anywhere, is of another type or is gone."""
    for key, value in log.items() if isinstance(log, dict) else enumerate(log) if isinstance(log, list) else ():
        for other in (None, 7, "x", [[]], [{}], {"a": []}, *damaged(value)):
            changed = copy.copy(log)
            changed[key] = other
            yield changed
        changed = copy.copy(log)
        del changed[key]
        yield changed


@pytest.mark.parametrize("name", LOGS)
def test_a_damaged_log_is_refused_as_bad_input_or_gives_valid_messages(read, name):
    for log in damaged(LOGS[name]):
        messages = None
        with suppress(InvalidInputError):
            messages = read(log).messages
        assert messages is None or check_messages(messages) == messages


@pytest.mark.parametrize("name", ["claude-code", "pi", "codex", "openhands sdk", "langchain to_dict"])
def test_unknown_records_are_counted_and_the_rest_is_read(read, name):
    transcript = read([*LOGS[name], *[{"type": "hologram", "kind": "hologram"}] * 2])

    assert (transcript.messages, transcript.unknown) == (read(LOGS[name]).messages, {"hologram": 2})
    assert "hologram (2)" in transcript.warnings[0]


def test_an_unknown_block_is_counted_and_kept_as_text(read):
    transcript = read([says("user", [tool_result("c1", [*text("See"), {"type": "hologram", "of": "QX-7"}])])])

    assert (transcript.unknown, "QX-7" in words(transcript)[0]) == ({"hologram block": 1}, True)


def test_bad_fields_are_named_with_their_line(read):
    with pytest.raises(InvalidInputError, match="log, line 7: its name is a number, not text"):
        read([*LOGS["claude-code"], claude("6", "5", "assistant", [logs.TOOL_USE | {"name": 3}])], as_lines=True)


@pytest.mark.parametrize(
    ("body", "tools"),
    [
        ({"system": text("Be brief."), "messages": logs.ANTHROPIC}, [{"name": "bash", "input_schema": {}}]),
        ({"instructions": "Be brief.", "input": "Hi"}, [{"type": "function", "name": "bash", "parameters": {}}]),
        ({"system": "Be brief.", **LOGS["sharegpt"]}, '[{"name": "bash", "parameters": {}}]'),
    ],
)
def test_a_top_level_system_prompt_and_tools_are_kept(read, body, tools):
    transcript = read(body | {"model": "m", "tools": tools})

    assert transcript.messages[0] == says("system", "Be brief.")
    assert transcript.tools == [{"type": "function", "function": {"name": "bash", "parameters": {}}}]


def test_made_up_call_ids_differ_and_stay_as_the_log_grows(read):
    shorter = read(LOGS["openai-chat legacy"]).messages
    longer = read(LOGS["openai-chat legacy"] * 2).messages

    assert longer[:4] == shorter
    assert longer[2]["tool_call_id"] != longer[6]["tool_call_id"] == calls_of(longer[5])[0].id


def test_a_request_body_stays_as_it_was_sent(read):
    messages = [says("user", "Go"), says("assistant", "```bash\nls\n```"), says("user", "<returncode>1</returncode>")]

    assert read({"messages": messages}).messages == messages


def test_claude_code_joins_a_reply_whose_tools_began_early(read):
    log = [
        *LOGS["claude-code"][:5],
        claude("5", "3", "assistant", [logs.TOOL_USE | {"id": "c2"}], "m1"),
        claude("6", "5", "user", [tool_result("c2", "Exit code 1 is what the file says")]),
    ]
    _, reply, _, second = read(log + log[-1:]).messages

    assert [call.id for call in calls_of(reply)] == ["c1", "c2"]
    assert (second["is_error"], "exit_code" in second) == (False, False)


def test_claude_code_tells_the_users_words_from_its_own(read):
    reminder = "<system-reminder>Plan mode</system-reminder>"
    stopped = "[Request interrupted by user]"
    custom = "<command-message>fix</command-message><command-args>the login</command-args>"
    log = [
        claude("1", None, "user", text(reminder) + text("Go")),
        claude("2", "1", "user", text(stopped)),
        claude("3", "2", "user", "Skill text", isMeta=True),
        claude("4", "3", "user", "<command-name>/model</command-name>"),
        claude("5", "4", "user", "So far", isCompactSummary=True),
        claude("6", "5", "user", custom),
        {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "Also this"}},
    ]

    assert [origin for origin, _ in turns(read(log))] == [
        *("harness", "user", "harness", "harness", "harness", "summary", "user", "user")
    ]


def test_claude_code_offers_rewound_turns_and_subagents_as_other_conversations(read):
    log = [
        claude("1", None, "user", "Go"),
        claude("s1", None, "user", "Search", isSidechain=True),
        claude("s2", "s1", "assistant", text("Found"), isSidechain=True),
        claude("2", "1", "assistant", text("Done")),
        {"type": "system", "subtype": "turn_duration", "uuid": "t", "parentUuid": "2"},
        claude("3", "t", "user", "Delete it"),
        claude("4", "2", "user", "Keep it"),
    ]

    assert read(log).conversations == 3
    assert [words(read(log, number)) for number in (1, 2, 3)] == [
        ["Go", "Done", "Keep it"],
        ["Go", "Done", "Delete it"],
        ["Search", "Found"],
    ]
    assert words(read(log[1:3])) == ["Search", "Found"]


def test_pi_follows_the_newest_branch(read):
    log = [*LOGS["pi"], {"type": "branch_summary", "id": "5", "parentId": "1", "summary": "Make failed"}]

    assert turns(read(log)) == [("user", logs.TASK), ("summary", "Make failed")]
    assert read(log, 2).messages == read(LOGS["pi"]).messages


def test_pi_marks_aborted_turns_and_the_users_own_commands(read):
    transcript = read(
        [
            pi("1", None, says("assistant", [], stopReason="aborted")),
            pi("2", "1", {"role": "bashExecution", "command": "ls", "output": "a.py", "exitCode": 0}),
        ]
    )

    assert turns(transcript) == [
        ("harness", "[The reply ended early: aborted]"),
        ("harness", "The user ran `ls`\na.py"),
    ]
    assert transcript.skipped == {"empty reply": 1}


def test_codex_marks_its_context_unwraps_output_and_honours_a_rollback(read):
    log = [
        {"type": "session_meta", "payload": {"base_instructions": {"text": "Be brief."}}},
        *rollout(
            says("user", text("<environment_context>", "input_text") + text("Go", "input_text")),
            {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "*** Begin Patch"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": '{"output":"No","metadata":{"exit_code":1}}'},
            says("user", text("Delete it", "input_text")),
        ),
        {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}},
        {"type": "compacted", "payload": {"message": "So far"}},
    ]
    transcript = read(log)

    assert [origin for origin, _ in turns(transcript)] == ["system", "harness", "user", "assistant", "tool", "summary"]
    assert calls_of(transcript.messages[3]) == [("c", "apply_patch", '{"input": "*** Begin Patch"}')]
    assert transcript.messages[4] == says("tool", "No", tool_call_id="c", exit_code=1)
    assert words(read(log, 2))[-1] == "Delete it"


def test_traffic_runs_through_a_compaction_and_parts_unrelated_requests(read):
    compaction = {"type": "compaction", "encrypted_content": "gAAA"}
    first = says("user", "One")
    log = [
        {"request": {"input": [first]}, "response": {"object": "response.compaction", "output": [first, compaction]}},
        {"request": {"input": [first, compaction, says("user", "Two")]}},
        {"request": {"input": "Write a title"}},
    ]

    assert [origin for origin, _ in turns(read(log))] == ["user", "summary", "user"]
    assert words(read(log, 2)) == ["Write a title"]


def test_swe_agent_marks_demonstrations_and_observations_and_adds_the_last_one(read):
    history = [
        says("user", "Like this", is_demo=True),
        says("user", "Fix it"),
        says("assistant", "ls"),
        says("user", "a.py"),
        says("assistant", "submit"),
    ]
    transcript = read({"history": history, "trajectory": [{"response": "submit", "observation": "diff"}]})

    assert [origin for origin, _ in turns(transcript)] == ["harness", "user", *["assistant", "observation"] * 2]
    assert words(transcript)[-1] == "diff"


@pytest.mark.parametrize(
    ("answer", "annotations"),
    [
        ("<returncode>-9</returncode>", {"origin": "observation", "exit_code": -9}),
        ("The last command <command>ls</command> timed out", {"origin": "observation", "is_error": True}),
        ("diff --git a/x b/x", {"origin": "observation"}),
        ("Please always provide EXACTLY ONE action", {"origin": "harness"}),
        ("The user added a new task: test it", {}),
    ],
)
def test_mini_swe_agent_tells_what_follows_a_command(read, answer, annotations):
    messages = [says("user", "Go"), says("assistant", "```bash\nls\n```"), says("user", answer)]
    transcript = read({"trajectory_format": "mini-swe-agent-1", "messages": messages})

    assert transcript.messages == [*messages[:2], says("user", answer, **annotations)]


def test_early_openhands_actions_become_calls_and_a_running_command_has_no_exit_code(read):
    action = {"id": 1, "source": "agent", "action": "run", "args": {"command": "serve", "thought": "Start it"}}
    observation = {"cause": 1, "observation": "run", "content": "Serving", "extras": {"exit_code": -1}}
    reply, result = read({"history": [[action, observation]]}).messages

    assert (reply["content"], calls_of(reply)[0][1:]) == ("Start it", ("run", '{"command": "serve"}'))
    assert result == says("tool", "Serving", tool_call_id=calls_of(reply)[0].id)


def test_the_openhands_sdk_joins_parallel_actions_and_flags_refused_ones(read):
    log = [
        event("SystemPromptEvent", system_prompt=text("Be brief.")[0], tools=[{"title": "bash"}]),
        *[event("ActionEvent", tool_name="bash", tool_call_id=each, llm_response_id="r") for each in "ab"],
        event("AgentErrorEvent", tool_call_id="a", error="No such tool"),
        event("UserRejectObservation", tool_call_id="b", rejection_reason="Not now"),
        event("Condensation", summary="So far"),
    ]
    transcript = read(log)

    assert words(transcript) == ["Be brief.", "", "No such tool", "Not now", "So far"]
    assert [message.get("is_error") for message in transcript.messages[2:4]] == [True, True]
    assert transcript.tools[0]["function"]["name"] == "bash"


def test_atif_answers_every_call_of_a_batch_that_shares_one_observation(read):
    calls = [{"tool_call_id": each, "function_name": "keys"} for each in "ab"]
    steps = [
        {"step_id": 1, "source": "agent", "tool_calls": calls, "observation": {"results": [{"content": "Screen"}]}},
        {"step_id": 2, "source": "system", "message": "Added context"},
    ]
    transcript = read({"steps": steps})

    assert [message.get("tool_call_id") for message in transcript.messages] == [None, "a", "b", None]
    assert turns(transcript)[2:] == [("tool", "Screen"), ("harness", "Added context")]


def test_tau2_keeps_the_users_calls_apart_from_the_agents(read):
    messages = [
        says("user", None, tool_calls=[{"id": "u", "name": "reboot", "arguments": {}, "requestor": "user"}]),
        says("tool", "Restarted", id="u", requestor="user"),
    ]
    log = {"info": {"environment_info": {"policy": "Be kind."}}, "simulations": [{"messages": messages}] * 2}

    assert read(log).conversations == 2
    assert turns(read(log)) == [
        ("system", "Be kind."),
        ("harness", "The user called reboot({})"),
        ("harness", "The user's tool returned: Restarted"),
    ]


def test_a_sharegpt_call_that_is_not_json_stays_text(read):
    log = [{"from": "function_call", "value": "{name: f"}, {"from": "observation", "value": "Bad call"}]

    assert turns(read(log)) == [("assistant", "{name: f"), ("observation", "Bad call")]
