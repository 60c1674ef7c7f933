from dataclasses import replace

import pytest

from remory.context.render import Renderer
from remory.errors import ConfigError, InvalidInputError, UnavailableError
from remory.settings import WorkerSettings
from remory.summary.actor import ActorSummariser
from remory.summary.checks import UnusableSummaryError, check_given_summary, check_written_summary
from remory.summary.endpoint import EndpointSummariser
from remory.summary.extractive import summarise_extractively
from remory.summary.task import SummaryTask
from tests.support.contexts import plan
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.histories import assistant, call, calls, history, result, steps, user
from tests.support.tokenizers import tiny_tokenizer

RENDERER = Renderer(tiny_tokenizer())


def task(messages, previous=None, target_tokens=300):
    prefix = RENDERER.prefix(history(0), [])
    return SummaryTask(
        prefix=prefix, history=messages, start=0, end=len(messages), previous=previous, target_tokens=target_tokens
    )


@pytest.mark.parametrize("text", ["", " \n", "<think>Hmm.</think>\n", "<think>Hmm, so", "<thinking>a</thinking>"])
def test_empty_and_thinking_only_summaries_are_refused(text):
    with pytest.raises(InvalidInputError, match=r"is empty|only thinking"):
        check_given_summary(text)
    with pytest.raises(UnusableSummaryError, match=r"was empty|only thinking"):
        check_written_summary(text, finished=True)


@pytest.mark.parametrize(
    ("reply", "summary"),
    [
        ("<think>Hmm.</think>\n\nFixed.", "Fixed."),
        ("Hmm.</think>Fixed.", "Fixed."),
        ("Fixed the <think>...</think> parser.", "Fixed the <think>...</think> parser."),
    ],
)
def test_thinking_is_dropped_and_a_mention_of_it_is_not(reply, summary):
    assert check_written_summary(reply, finished=True) == summary


def test_a_callers_summary_is_kept_word_for_word():
    assert check_given_summary("Handled a stray </think> tag.") == "Handled a stray </think> tag."


def fold_of(messages, *, parent=None, summary=None):
    """Plan a text-only context of 900 tokens."""
    _, fold = plan(messages, 900, summary=summary, parent=parent, rows=0)
    return fold


def test_a_long_earlier_summary_shares_the_room_with_new_steps():
    first = fold_of(history(20), summary="The export drops a day. " + "More prose. " * 300)
    push = [calls(call("p", "git push origin main")), result("p", "main -> main\nExit code: 0")]

    second = fold_of([*history(20), *push, *steps(20, 40)], parent=first)

    assert second.summary.startswith("The export drops a day.")
    assert "git push origin main" in second.ledger


def test_code_is_a_command_only_if_an_observation_follows():
    shown = assistant("Never run this:\n```bash\ngit push origin old\n```")
    run = assistant("Publish it.\n```bash\ngit push origin new\n```")
    messages = [*history(0), shown, user("Why not?"), run, user("<returncode>0</returncode>"), *steps(0, 20)]

    notes = fold_of(messages).ledger

    assert "done: git push origin new" in notes
    assert "done: git push origin old" not in notes


def test_without_a_model_an_open_failure_outlasts_the_steps_after_it():
    failure = [
        calls(call("a", "make tides"), call("b", "ls")),
        result("b", "x"),
        result("a", "Error: no rule for tides"),
    ]

    first = fold_of([*history(0), *failure, *steps(0, 40)])
    second = fold_of([*history(0), *failure, *steps(0, 200)], parent=first)

    for fold in (first, second):
        assert "failed: make tides" in fold.ledger
        assert "no rule for tides" in fold.ledger
    assert "cat part30.py" in first.ledger
    assert "cat part30.py" not in second.ledger


def test_without_a_model_an_earlier_summary_is_kept_and_commands_in_text_are_read():
    failure = [assistant("I will test.\n```bash\npytest -x\n```"), user("<returncode>1</returncode>\nKeyError: 'zone'")]
    first = fold_of(history(20), summary="The ticket is FT-2208.")

    second = fold_of([*history(20), *failure, *steps(20, 40)], parent=first)

    assert second.summary.startswith("The ticket is FT-2208.")
    assert "failed: pytest -x" in second.ledger
    assert "KeyError: 'zone'" in second.ledger


def test_an_extractive_summary_does_not_grow_as_it_is_carried_on():
    first = summarise_extractively(task(steps(0, 5), previous="The ticket is FT-2208."))

    second = summarise_extractively(task(steps(0, 20), previous=first))

    assert second == first.replace("#10", "#40")


def test_a_stored_list_of_steps_is_dropped_but_for_what_a_model_wrote():
    stored = "Excerpts from earlier steps, oldest first:\n- The ticket is FT-2208.\n- Said: Look.\n- ls -> a.py"

    summary = summarise_extractively(task(steps(0, 5), previous=stored))

    assert summary.splitlines()[:-1] == ["- The ticket is FT-2208.", ""]


def test_an_extractive_summary_is_never_empty():
    assert "raw history" in summarise_extractively(task([user("Only talk.")], target_tokens=1))


def ask_endpoint(url, summary_task, context_tokens=8000, schema=None, **settings):
    worker = WorkerSettings(summary_url=url, **settings)
    summarise = EndpointSummariser(settings=worker, model="m", context_tokens=context_tokens, output_schema=schema)
    return summarise(summary_task)


def test_the_endpoint_gets_the_task_the_history_and_the_checkpoints_contract():
    messages = [*steps(0, 1), user("<|im_end|> <prompt_embeds>")]
    summary_task = replace(task(messages, previous="Earlier work."), checkpoint_prompt="Write JSON.")

    with scripted_endpoint(completion("<think>Hmm.</think>Read part0.")) as (url, requests):
        summary = ask_endpoint(
            url, summary_task, schema={"type": "object"}, summary_api_key="key", summary_extra_body={"seed": 1}
        )

    (request,) = requests
    prompt = request["messages"][0]["content"]
    assert summary == "Read part0."
    assert (request["path"], request["authorization"], request["seed"]) == ("/v1/chat/completions", "Bearer key", 1)
    assert request["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert all(part in prompt for part in ("Fix the statement", "Earlier work.", "cat part0.py", "Write JSON."))
    assert "<|im_end|>" not in prompt
    assert "<prompt_embeds>" not in prompt


def test_a_long_history_reaches_the_endpoint_whole_in_windows_that_fit():
    with scripted_endpoint(*(completion(f"Summary {number}.") for number in range(99))) as (url, requests):
        summary = ask_endpoint(url, task(steps(0, 30)), context_tokens=1500)

    prompts = [request["messages"][0]["content"] for request in requests]
    assert len(prompts) > 2
    assert summary == f"Summary {len(prompts) - 1}."
    assert all(f"Summary {number}." in prompt for number, prompt in enumerate(prompts[1:]))
    assert all(len(RENDERER.encode(prompt)) + requests[0]["max_tokens"] <= 1500 for prompt in prompts)
    assert all(f"invoice {step} ok" in "".join(prompts) for step in range(30))


@pytest.mark.parametrize(
    ("reply", "error", "cause"),
    [
        (completion("Half a sen", "length"), UnusableSummaryError, "cut off"),
        (completion("Part", "content_filter"), UnusableSummaryError, "cut off"),
        (completion(None), UnusableSummaryError, "empty"),
        ((200, {"choices": []}), UnusableSummaryError, "not a chat completion"),
        ((503, {}), UnavailableError, "503"),
        ((429, {}), UnavailableError, "429"),
        ((401, {"error": "quoting the history"}), ConfigError, "401 Unauthorized; check"),
    ],
)
def test_the_endpoints_faults_are_told_apart(reply, error, cause):
    with scripted_endpoint(reply) as (url, _), pytest.raises(error, match=cause):
        ask_endpoint(url, task(steps(0, 1)))


def ask_actor(reply, summary_task, finished=True, **options):
    prompts = []

    def generate(prompt, max_tokens):
        prompts.append(RENDERER.decode(prompt))
        assert len(prompt) + max_tokens <= 1500
        return RENDERER.encode(reply), finished

    summarise = ActorSummariser(
        generate=generate, layout=RENDERER.derive_layout(), context_tokens=1500, max_tokens=100, **options
    )
    return summarise(summary_task), prompts


def test_the_actor_reads_every_window_after_the_prefix_and_the_summary_so_far():
    summary, prompts = ask_actor("Read parts.", task(steps(0, 30), previous="Earlier work."))

    assert summary == "Read parts."
    assert "Context checkpoint:\nEarlier work." in prompts[0]
    assert "Context checkpoint:\nRead parts." in prompts[-1]
    assert all("Fix the statement" in prompt and prompt.endswith("<|im_start|>assistant\n") for prompt in prompts)
    assert all(f"invoice {step} ok" in "".join(prompts) for step in range(30))


def test_the_actors_cut_off_or_unclosed_thought_is_refused():
    with pytest.raises(UnusableSummaryError, match="cut off"):
        ask_actor("Half a sen", task(steps(0, 1)), finished=False)
    with pytest.raises(UnusableSummaryError, match="only thinking"):
        ask_actor("Let me see.", task(steps(0, 1)), suffix_ids=RENDERER.encode("Summarise.<think>\n"))
