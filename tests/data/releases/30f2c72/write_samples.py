"""Wrote bucket/, starter/ and picks/ with the code of release 30f2c72. It refuses to write over them."""
# The modules below are the release's, and many have moved since.
# isort: skip_file

import json
import random
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import remory
from remory.hashing import checksum, hash_json
from remory.history.chain import hash_chain
from remory.history.chat_form import ChatForm
from remory.history.fold import Fold
from remory.history.template import Template
from remory.jobs.pending import Pending
from remory.jobs.records import JobLog, Request
from remory.jobs.research import Ending, Question, ResearchLog
from remory.layout import PromptLayout
from remory.lookup.handovers import repository_note
from remory.lookup.indexing import further_segments, recipe_of
from remory.memory import Memory
from remory.model.actor import Actor
from remory.model.checkpoint import load_checkpoint, save_checkpoint
from remory.model.config import parse_config
from remory.model.encoder import Encoder
from remory.model.loading import load_model
from remory.model.network import MemoryNetwork
from remory.model.untrained import Shape, sized_config
from remory.recall.answers import Answer, Citation
from remory.recall.pages import pages_of
from remory.store.bucket import Bucket
from remory.store.memos import write_memo
from remory.store.records import Manifest, ModelInfo, SoftTokensInfo, Span
from remory.store.removal import retire_versions
from remory.store.repositories import file_session
from remory.store.session import Session
from remory.store.vectors import StoredIndex
from remory.tensors import SOFT_TOKENS, save_tensors

HERE = Path(__file__).parent
LAYOUT = PromptLayout(
    summary_before=(126, 125, 124),
    summary_after=(127, 123),
    memory_before=(126, 125, 122, 121),
    memory_after=(127, 120),
    placeholder=127,
)


class DictBucket(Bucket):
    def __init__(self):
        self.objects = {}

    def get(self, key):
        return self.objects.get(key)

    def create(self, key, data):
        is_new = key not in self.objects
        self.objects.setdefault(key, data)
        return is_new

    def delete(self, key):
        del self.objects[key]

    def delete_all(self, keys):
        for key in list(keys):
            self.delete(key)

    def keys(self, prefix, page_size=None):
        return iter(sorted(key for key in self.objects if key.startswith(prefix)))


def exchange(number, command, output, exit_code):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    call = {"id": f"c{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"c{number}", "content": output, "exit_code": exit_code},
    ]


HISTORY = [
    {"role": "system", "content": "You are a coding agent."},
    {"role": "user", "content": "Fix the ferry's fares."},
    *exchange(1, "pytest tests/test_fares.py", "FAILED test_return_fare: 12.49 != 12.50", 1),
    *exchange(2, "sed -n 10,20p ferry/tariff.py", "return round(round(fare, 3), 2)", 0),
    *exchange(3, "sed -i s/floor/round/ ferry/fares.py", "", 0),
    *exchange(4, "pytest tests/test_fares.py", "3 passed", 0),
]


def write_json(path, fields):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def submit(session, count, budget):
    request = Request(history=session.write_history(HISTORY[:count]), tools=[], summary=None, budget=budget)
    return JobLog.submit(session, request)


def write_version(session, version, count):
    job, state = submit(session, count, budget=900)
    # No field has its default, so that one that is no longer read is missed.
    form = ChatForm(
        template=Template(takes_system=False, takes_tools=False, alternates=False),
        around_summary=("<summary>", "</summary>"),
        around_rows=("<memory>", "</memory>"),
        shows_names=True,
        special_tokens=("<turn>",),
        is_exact=False,
    )
    summary = f"Summary {version}: the fare is rounded twice."
    fold = Fold(start=2, end=count - 2, summary=summary, instructions=None, replacements=[], chat_form=form)
    data = save_tensors({SOFT_TOKENS: np.arange(8, dtype=np.float32).reshape(2, 4) * version})
    model = ModelInfo(
        fingerprint=hash_json("model"),
        actor="example/actor",
        actor_revision="0" * 40,
        model_type="qwen3",
        checkpoint="example/checkpoint",
        trained=True,
        width=4,
        dtype="float32",
        layout=LAYOUT,
    )
    soft_tokens = SoftTokensInfo(
        sha256=session.write_tensor(data),
        xxh3_128=checksum(data),
        count=2,
        node_depths=[1],
        source_tokens=16,
        built_from="history",
    )
    manifest = Manifest(
        tenant=session.tenant,
        session=session.id,
        version=version,
        parent=version - 1 or None,
        job=job.id,
        submission=state.submission,
        fingerprint=hash_json("prefix"),
        model=model,
        history=job.request().history,
        covers=Span(count=fold.end, chain=hash_chain(HISTORY)[fold.end]),
        tools=[],
        fold=fold,
        summary_source="extractive",
        summary_ids_sha256=hash_json([1, 2, 3]),
        context_prefix_chain=hash_chain(fold.prefix(HISTORY))[-1],
        soft_tokens=soft_tokens,
        budget=900,
        history_tokens=1200,
        context_tokens=800,
        notes={"summary_fallback": "The endpoint did not answer."},
    )
    session.commit(manifest)
    job.update(lambda state: state.then("done", attempt=1, version=version, is_committing=True))
    return Memory(session, manifest)


def write_research(session, history):
    answer = Answer(
        text="The return fare was a cent short.",
        citations=[Citation(page=0, position=3, quote="12.49 != 12.50"), Citation(page=0, position=0, quote=None)],
        stopped="sufficient",
        rounds=1,
        notes={"memos_missing": "An outage kept some pages from getting a memo."},
    )
    question = Question(question="Why did the tests fail?", history=history)
    jobs = {status: ResearchLog.submit(session, question) for status in ("done", "failed", "queued")}
    jobs["done"].begin_attempt()
    jobs["done"].end(Ending(status="done", answer=answer))
    jobs["failed"].end(Ending(status="failed", error_type="ConfigError", error="REMORY_SUMMARY_URL is not set"))
    jobs["queued"].pending.write(session.bucket)
    page = pages_of(HISTORY)[0]
    write_memo(session, page.name, "The fare was rounded twice.")
    return {"research": {status: job.id for status, job in jobs.items()}, "answer": asdict(answer), "page": page.name}


def write_index(session):
    generator = np.random.default_rng(0)

    def embed(texts):
        vectors = generator.normal(size=(len(texts), 4))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    index = StoredIndex(session, recipe_of("embedder", 0.5))
    segments = list(further_segments(HISTORY[:6], [], embed, 0.5))
    segments += further_segments(HISTORY, segments[:], embed, 0.5)
    for segment in segments:
        index.write(segment, hash_chain(HISTORY))
    return {"index": index.recipe, "vectors": [row.tolist() for segment in segments for row in segment.rows()]}


def write_bucket(folder):
    bucket = DictBucket()
    session = Session.find_or_create(bucket, "acme", "ferry")
    retired_context = write_version(session, 1, 6).apply(HISTORY).messages
    memory = write_version(session, 2, len(HISTORY))
    retire_versions(session, keep=1)
    failed, _ = submit(session, len(HISTORY), budget=1)
    failed.update(lambda state: state.then("failed", attempt=1, error_type="BudgetError", error="1 token is too few"))
    queued, state = submit(session, len(HISTORY), budget=700)
    Pending.of(queued, state).write(bucket)
    file_session(session, "acme/ferry", "4f2a9c1", "resolved")
    expected = {
        "history": HISTORY,
        "soft_tokens": memory.soft_tokens.tolist(),
        "context": memory.apply(HISTORY).messages,
        "context_for_vllm": memory.apply(HISTORY).for_vllm(soft_tokens=False),
        "retired_context": retired_context,
        "anchors": [asdict(anchor) for anchor in repository_note(bucket, "acme", "acme/ferry").anchors],
        **write_research(session, queued.request().history),
        **write_index(session),
    }
    for key, data in bucket.objects.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)
    write_json(folder / "expected.json", expected)


def write_starter(folder):
    starter = Path(remory.__file__).parent / "starter"
    for name in ("config.json", "manifest.json"):
        shutil.copy(starter / name, folder)
    weights = load_file(starter / "model.safetensors")
    tensors = {name: [str(each.dtype).removeprefix("torch."), list(each.shape)] for name, each in weights.items()}
    write_json(folder / "tensors.json", tensors)


def write_picks(folder):
    actor = Actor(load_model(HERE.parents[1] / "golden" / "actor", dtype=torch.float32, device_map="cpu"))
    config = sized_config(
        actor, "golden/tiny-actor", None, LAYOUT, Shape(architecture="picks", ratio=4, block_tokens=64)
    )
    config["compressor"]["head_dim"] = 8
    config["compressor"]["picker"] |= {"hidden_size": 8, "span": 6}
    config["residual"]["memory_budget"] = 64
    config["summary_contract"]["source"] = "extractive"
    # Every weight is random, so that each one counts. They are stored in the starter's dtype.
    torch.manual_seed(0)
    weights = MemoryNetwork(parse_config(config).network).state_dict()
    dtype = load_file(Path(remory.__file__).parent / "starter" / "model.safetensors")["fc.weight"].dtype
    weights = {name: (each + 0.1 * torch.randn_like(each)).to(dtype) for name, each in weights.items()}
    save_checkpoint(folder, config, weights)

    checkpoint = load_checkpoint(str(folder))
    encoder = Encoder(actor, checkpoint)
    generator = random.Random(0)
    steps = []
    rows = {}
    memory = None
    # Spare slots; then a last block that borrows rows; then more blocks than the budget holds.
    for name, length in {"short": 10, "recompressed": 100, "merged": 300}.items():
        sizes = {"prefix_ids": 7, "history_ids": length, "summary_ids": 9}
        ids = {key: generator.choices(range(120), k=size) for key, size in sizes.items()}
        encoding = encoder.encode(**ids, previous=memory)
        memory = encoding.memory
        print(name, encoding.source_tokens, memory.node_depths)
        steps.append({"name": name, **ids, "node_depths": list(memory.node_depths)})
        rows[name] = memory.rows.contiguous()
    save_file(rows, folder / "reference.safetensors")
    write_json(folder / "reference.json", {"digest": checkpoint.digest, "steps": steps})


if __name__ == "__main__":
    for name, write in {"bucket": write_bucket, "starter": write_starter, "picks": write_picks}.items():
        (HERE / name).mkdir()
        write(HERE / name)
