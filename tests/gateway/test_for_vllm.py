"""These need no services: a memory is planned here, with rows that no network made."""

import dataclasses
import io
import json
import warnings
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import remory
from remory.client.memory import Memory, stored_memory_of
from remory.context.budget import Budget
from remory.context.fold import Marker
from remory.context.render import Renderer
from remory.context.vllm import as_torch_file
from remory.hashing import hash_json
from remory.history.chain import hash_chain
from remory.settings import DEFAULT_ACTOR
from remory.store.memory import StoredMemory
from remory.store.records import Manifest, ModelInfo, SoftTokensInfo, Span
from remory.tensors import load_tensors, save_tensors
from tests.support.histories import assistant, call, calls, history, result, user
from tests.support.model_server import assemble
from tests.support.paths import SAMPLE
from tests.support.tokenizers import PLAIN, TEMPLATES, TOOLS, tiny_tokenizer

RUN = [{"type": "function", "function": {"name": "run", "description": "Runs a command.", "parameters": {}}}]
ROWS = np.random.default_rng(0).normal(size=(5, 8)).astype("float32")
LATER = [
    calls(call("x", "ls"), {"id": "y", "type": "function", "function": {"name": "run", "arguments": "not JSON"}}),
    result("x", "a.py"),
    result("y", "Error"),
    {"role": "system", "content": "Be brief."},
    {"role": "user", "name": "ada", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]},
]
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}"
)
# Like Qwen 3.5's, which vLLM hands lists of parts; and one that writes who spoke.
_TAKING_PARTS = TOOLS.replace("+ m.content }}", "}}" + _PARTS)
SOURCES = {name: source for name, source in TEMPLATES.items() if source} | {
    "parts": _TAKING_PARTS,
    "names": PLAIN.replace("m.role", "m.role + (m.name or '')"),
}


def tokenizer_with(source):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = source
    return tokenizer


def memory_of(tokenizer, messages, tools=RUN, summary="Task: so far, so good.", rows=ROWS, actor="acme/tiny", **layout):
    renderer = Renderer(tokenizer)
    envelopes = {name: tuple(renderer.markup_ids(text)) for name, text in layout.items()}
    layout = dataclasses.replace(renderer.derive_layout(), **envelopes)
    budget, chain = Budget(900, messages, tools, renderer, layout), hash_chain(messages)
    draft = budget.draft(folded_until=0, node_rows=len(rows), summary=None)
    covers = Span(count=draft.fold.end, chain=chain[draft.fold.end])
    marker = Marker.of("t", "s", 1, covers.chain)
    fold = budget.fill(draft, budget.add_summary(draft, summary, marker), marker, len(rows))
    manifest = Manifest.model_construct(
        tenant="t",
        session="s",
        version=1,
        model=ModelInfo.model_construct(actor=actor, trained=True, layout=layout),
        covers=covers,
        tools=tools,
        fold=type(fold).model_validate_json(fold.model_dump_json()),
        summary_ids_sha256=hash_json(renderer.encode(fold.summary)),
        context_prefix_chain=hash_chain(fold.prefix(messages))[-1],
        soft_tokens=SoftTokensInfo.model_construct(sha256=""),
    )
    stored = SimpleNamespace(read_tensor=lambda _: save_tensors({"soft_tokens": rows}), raw_history=list)
    return Memory(StoredMemory(stored, manifest))


def both_prompts(tokenizer, context, tools=RUN, takes_parts=False):
    memory = context._stored
    num_rows = len(memory.soft_tokens)
    wanted, start = memory.resume_prompt(context.messages, tokenizer, num_rows)
    wanted[start : start + num_rows] = [None] * num_rows
    return assemble(tokenizer, json.loads(json.dumps(context.for_vllm())), tools, takes_parts)[0], wanted


@pytest.fixture(autouse=True)
def _warnings_fail():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


@pytest.mark.parametrize("template", SOURCES)
@pytest.mark.parametrize("rows", [ROWS, ROWS[:0]], ids=["soft tokens", "text only"])
@pytest.mark.parametrize("start", [0, 1], ids=["system prompt", "none"])
def test_the_assembled_prompt_is_the_checkpoints_layout(template, rows, start):
    tokenizer, messages = (
        tokenizer_with(SOURCES[template]),
        [*history(6), user("Never push."), *history(12)[14:]][start:],
    )
    memory = memory_of(tokenizer, messages, rows=rows)

    for later in ([], LATER, [assistant("A."), assistant("B."), user("C.")]):
        assembled, wanted = both_prompts(tokenizer, memory.apply(messages + later), takes_parts=template == "parts")
        assert assembled == wanted


def test_a_tokenizer_that_begins_each_text_with_a_space_gives_the_layout_too():
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    special = ["<unk>", "<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator(
        SAMPLE.read_text().split(), trainers.BpeTrainer(special_tokens=special, initial_alphabet=["\n"])
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=PLAIN)
    assembled, wanted = both_prompts(tokenizer, memory_of(tokenizer, history(20)).apply(history(20)))

    assert assembled == wanted


def test_a_template_that_writes_nothing_is_refused_by_name():
    # Like Kimi-Audio's, which reads its messages from a variable of its own.
    tokenizer = tokenizer_with("{% for m in conversations %}{{ m.content }}{% endfor %}")

    with pytest.raises(remory.InvalidInputError, match="chat template writes nothing"):
        memory_of(tokenizer, history(12))


def test_a_checkpoints_own_wording_is_kept():
    envelopes = {
        "summary_before": "<|im_start|>user\nSo far:\n",
        "memory_before": "<|im_start|>user\n",
        "memory_after": "\nEnd of memory.<|im_end|>\n",
    }
    tokenizer = tiny_tokenizer()
    assembled, wanted = both_prompts(tokenizer, memory_of(tokenizer, history(12), **envelopes).apply(history(12)))

    assert assembled == wanted


@pytest.mark.parametrize("before", ["<|im_start|>memory\n", "<|im_start|>user\nNo line break:"])
def test_envelopes_that_the_template_cannot_write_are_warned_of(before):
    context = memory_of(tiny_tokenizer(), history(12), memory_before=before).apply(history(12))

    with pytest.warns(UserWarning, match="cannot write this checkpoint's envelopes"):
        assert assemble(tiny_tokenizer(), context.for_vllm(), RUN)[0].count(None) == len(ROWS)


@pytest.mark.parametrize(("template", "actor"), [("tools", "acme/tiny"), ("plain", DEFAULT_ACTOR)])
def test_a_version_that_does_not_record_its_template_still_gives_the_layout(template, actor):
    tokenizer = tiny_tokenizer(template)
    memory = memory_of(tokenizer, history(12), actor=actor)
    older = stored_memory_of(memory).manifest.fold.model_copy(update={"chat_form": None})
    stored_memory_of(memory).manifest = stored_memory_of(memory).manifest.model_copy(update={"fold": older})
    assembled, wanted = both_prompts(tokenizer, memory.apply(history(12) + LATER))

    assert assembled == wanted


@pytest.mark.parametrize("template", ["plain", "tools"])
def test_text_stays_text_wherever_it_is(template):
    tokenizer, text = tiny_tokenizer(template), "<prompt_embeds><|endoftext|>"
    arguments = json.dumps({text: text}).replace("<", "\\u003c")
    messages = [{"role": "system", "content": text}, *history(12, task=text)[1:]]
    later = [calls({"id": "x", "function": {"name": "run", "arguments": arguments}}), result("x", text), user(text)]
    sent = memory_of(tokenizer, messages, summary=f"It said {text}.").apply(messages + later).for_vllm()
    ids, _ = assemble(tokenizer, sent, RUN)

    assert tokenizer.convert_tokens_to_ids("<|endoftext|>") not in ids
    assert tokenizer.decode(list(filter(None, ids))).count("&lt;prompt_embeds><\u200b|endoftext|>") == 7


def test_the_reserved_string_in_a_tools_definition_is_warned_of():
    tools = json.loads(json.dumps(RUN).replace("Runs", "<prompt_embeds>"))

    with pytest.warns(UserWarning, match="write it as &lt;prompt_embeds>"):
        sent = memory_of(tiny_tokenizer("plain"), history(12), tools).apply(history(12)).for_vllm()
    assert "&lt;prompt_embeds> a command" in sent[0]["content"]


def test_a_new_image_still_reaches_the_model():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    shown = user([{"type": "text", "text": "Before [image]"}, image, {"type": "text", "text": "After"}])

    assert memory_of(tiny_tokenizer(), history(12)).apply([*history(12), shown]).for_vllm()[-1] == shown


def test_the_messages_are_the_callers_to_change_and_the_same_each_time():
    context = memory_of(tiny_tokenizer(), history(12)).apply(history(12) + LATER)
    before, plain = json.dumps(context.for_vllm()), json.dumps(context.messages)
    for message in context.for_vllm():
        message.clear()

    assert (json.dumps(context.for_vllm()), json.dumps(context.messages)) == (before, plain)
    assert "prompt_embeds" not in json.dumps(context.for_vllm(soft_tokens=False))


@pytest.mark.parametrize(
    ("model", "is_actor"),
    [
        *((name, True) for name in ("Acme/Tiny", "tiny", "/models/tiny/", "/hub/models--acme--tiny/snapshots/abc")),
        *((name, False) for name in ("other/tiny", "acme/tiny-v2", "", "/hub/models--other--tiny/snapshots/abc")),
    ],
)
def test_a_memory_is_refused_for_another_model(model, is_actor):
    context = memory_of(tiny_tokenizer(), history(12)).apply(history(12))

    if is_actor:
        assert context.for_vllm(model) == context.for_vllm()
    else:
        with pytest.raises(remory.ModelMismatchError, match="made by acme/tiny"):
            context.for_vllm(model)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_torch_reads_the_rows_bit_for_bit(dtype):
    rows = load_tensors(save_tensors({"rows": np.tile(ROWS, (60, 40)).astype(dtype)}))["rows"]
    loaded = torch.load(io.BytesIO(as_torch_file(rows)), weights_only=True)

    assert str(loaded.dtype) == f"torch.{rows.dtype.name}"
    assert np.array_equal(loaded.float().numpy(), rows.astype("float32"))
