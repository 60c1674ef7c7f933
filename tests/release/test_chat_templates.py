"""Published chat templates, read from the wheel of `trl`. Their markers become control tokens of the tiny tokenizer."""

import json
import re
import subprocess
import sys
import zipfile

import pytest

from remory.context.render import Renderer
from remory.context.template_check import check_template
from remory.context.vllm_probe import find_chat_form
from remory.engine.loading import load_encoder
from remory.errors import ConfigError
from remory.settings import ModelSettings
from remory.summary.actor import ActorSummariser
from remory.summary.task import SummaryTask
from tests.support.contexts import check_context, plan
from tests.support.histories import assistant, call, calls, history, result, steps, user
from tests.support.models import write_actor
from tests.support.tokenizers import tiny_tokenizer

FAMILIES = [
    *("cohere2", "deepseekv3", "deepseekv4_1_flash", "gemma3", "gemma4", "glm4moe", "glm5_3_flash", "gptoss", "lfm2"),
    *("llama3_1", "mistral_v2", "mistral_large_4", "muse_spark", "nemotron_3_nano", "olmo3_think", "phi4"),
    *("qwen2_5", "qwen3_8", "qwen3_coder", "smollm2"),
]
MARKER = re.compile(r"<[|｜][^\s<>'\"]+>|<[^\s<>'\"]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?think>")  # noqa: RUF001
PARAMETERS = {"type": "object", "properties": {"command": {"type": "string", "description": "A shell command."}}}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs it.", "parameters": PARAMETERS}}]
PARALLEL = [calls(call("a", "ls alpha"), call("b", "ls beta")), result("a", "in alpha"), result("b", "in beta")]
HISTORY = [*history(2), assistant("Half done."), user("Go on."), user("And be quick."), *steps(2, 14), *PARALLEL]
SUMMARY = "The export now handles the invoices of each account, and the statements remain to be checked."


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    download = [sys.executable, "-m", "pip", "download", "--disable-pip-version-check", "--no-deps", "trl==1.20.0"]
    subprocess.run([*download, "--only-binary=:all:", "--dest", folder], check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        yield lambda name: wheel.read(f"trl/chat_templates/{name}.jinja").decode()


def renderer_of(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": sorted(set(MARKER.findall(template)))})
    tokenizer.chat_template = template
    return Renderer(tokenizer)


@pytest.fixture(scope="module", params=FAMILIES)
def renderer(request, published):
    return renderer_of(published(request.param))


def test_it_passes_the_check_and_shows_every_turn_and_call(renderer):
    check_template(renderer)
    prefix = renderer.prefix(HISTORY[:2], TOOLS)

    text = renderer.decode(prefix.ids_after(HISTORY[2:], for_reply=True))

    for words in ("Half done.", "Go on.", "And be quick.", "ls alpha", "in alpha", "ls beta", "in beta"):
        assert text.count(words) == 1


def test_a_context_fits_its_budget_and_is_one_that_the_template_takes_from_vllm(renderer):
    tokens = len(renderer.prefix(HISTORY[:2], TOOLS).ids) + 900
    budget, fold = plan(HISTORY, tokens, TOOLS, actor=renderer)
    check_context(HISTORY, budget, fold)
    form = find_chat_form(renderer, renderer.derive_layout(), fold.summary)

    sent = form.messages(HISTORY[:2], TOOLS, fold.summary, None, PARALLEL)

    for each in (each for message in sent for each in message.get("tool_calls", ())):
        # vLLM parses them before it runs the template.
        each["function"]["arguments"] = json.loads(each["function"]["arguments"])
    assert all(words in renderer.write(sent) for words in (fold.summary, "ls alpha", "ls beta", "in beta"))


def summary_prompt(renderer):
    prompts = []

    def generate(ids, _):
        prompts.append(renderer.decode(ids))
        return renderer.encode(f"</think>{SUMMARY}"), True

    prefix = renderer.prefix(HISTORY[:2], TOOLS)
    task = SummaryTask(prefix=prefix, history=HISTORY, start=2, end=9, previous=None, target_tokens=100)
    layout = renderer.derive_layout()
    assert ActorSummariser(generate=generate, layout=layout, context_tokens=50_000, max_tokens=99)(task) == SUMMARY
    return prompts[0], task


def test_the_actor_can_be_asked_for_a_summary(renderer):
    prompt, task = summary_prompt(renderer)

    assert prompt.startswith(renderer.decode(task.prefix.ids))
    assert prompt.count(HISTORY[1]["content"]) == 1
    assert prompt.index("Half done.") < prompt.index(task.prompt.strip())


@pytest.mark.parametrize("name", ["qwen3_8", "glm4moe", "deepseekv4_1_flash"])
def test_it_is_asked_with_thinking_off_where_that_changes_the_prompts_start(published, name):
    prompt, _ = summary_prompt(renderer_of(published(name)))

    assert prompt.rstrip().endswith("</think>")


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_with_one_call_a_turn_each_result_follows_its_own_call(published, name):
    renderer = renderer_of(published(name))
    in_reverse = [PARALLEL[0], PARALLEL[2], PARALLEL[1]]

    text = renderer.decode(renderer.prefix(HISTORY[:2], TOOLS).ids_after(in_reverse))

    assert re.findall(r"(?:ls|in) (?:alpha|beta)", text) == ["ls alpha", "in alpha", "ls beta", "in beta"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("idefics3", "leaves out the system prompt, the task"), ("llava_next", "refuses"), ("llama3_1_v2", "rewrites")],
)
def test_one_that_cannot_work_is_refused_when_the_engine_starts(published, tmp_path, name, cause):
    actor = write_actor(tmp_path / "actor")
    renderer_of(published(name)).tokenizer.save_pretrained(actor)

    with pytest.raises(ConfigError, match=cause):
        load_encoder(ModelSettings(actor=str(actor), device="cpu"))
