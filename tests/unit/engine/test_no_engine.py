"""What a worker without an engine counts with."""

import json
import os
import subprocess
import sys
import traceback

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import remory
from remory.context.budget import Budget
from remory.context.fold import Marker
from remory.context.template_check import check_template
from remory.engine.no_engine import load_without_weights
from remory.engine.stand_in import StandInTokenizer
from remory.local.logs import cause_in
from remory.settings import ModelSettings
from remory.summary.extractive import fold_by_rules
from tests.support.histories import history
from tests.support.tokenizers import tiny_tokenizer
from tests.support.upstream import Upstream


def served_for(actor, **settings):
    return load_without_weights(ModelSettings(actor=actor and str(actor), **settings))


def run_python(code, **variables):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)


def test_a_folder_without_weights_gives_its_tokenizer_and_its_context_length(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    config = {"model_type": "llama", "hidden_size": 32, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(config))

    served = served_for(tmp_path)

    assert served.why_estimated is None
    assert served.renderer.encode("the invoice") == tiny_tokenizer().encode("the invoice")
    assert (served.description.context_limit, served.description.model.width) == (4096, 32)
    assert served_for(tmp_path, context_limit=1000).description.context_limit == 1000


def test_another_template_or_the_stand_in_has_another_fingerprint(tmp_path):
    for template in ("tools", "plain"):
        tiny_tokenizer(template).save_pretrained(tmp_path / template)

    served = [served_for(actor) for actor in (tmp_path / "tools", tmp_path / "plain", None)]

    assert len({each.description.model.fingerprint for each in served}) == 3


def test_a_template_that_cannot_work_is_refused_at_once_with_a_way_out(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")

    with pytest.raises(remory.ConfigError, match=r"trial history .* Set REMORY_ACTOR") as caught:
        served_for(tmp_path)

    log = tmp_path / "worker.log"
    log.write_text("".join(traceback.format_exception(caught.value)))
    assert "Set REMORY_ACTOR" in cause_in(log)


@pytest.mark.parametrize(
    ("actor", "reason"),
    [
        (None, "REMORY_ACTOR names no model"),
        ("gpt-5", "neither a folder nor a hub name"),
        ("/models/on/another/machine", "neither a folder nor a hub name"),
    ],
)
def test_a_model_with_no_tokenizer_gets_the_stand_in_and_a_reason(actor, reason):
    served = served_for(actor)

    assert reason in served.why_estimated
    check_template(served.renderer)


@pytest.mark.parametrize(("file", "reason"), [("config.json", "no tokenizer's files"), ("tokenizer.json", "load it")])
def test_so_does_a_folder_with_a_missing_or_damaged_tokenizer(tmp_path, file, reason):
    (tmp_path / file).write_text("{")

    assert reason in served_for(tmp_path).why_estimated


def test_so_does_a_name_that_the_hub_does_not_have(tmp_path):
    code = "from worker.connections import model_without_engine; print(model_without_engine().why_estimated)"

    # It answers 404 to all of the hub's routes.
    with Upstream([]).running() as hub:
        address = hub.url.removesuffix("/v1")
        done = run_python(code, REMORY_ACTOR="example/closed", HF_ENDPOINT=address, HF_HOME=str(tmp_path))

    assert "the hub answered 404" in done.stdout, done.stderr


@given(st.text())
@example("\x00 \x00a\x00")
def test_the_stand_in_decodes_any_part_of_what_it_encodes(text):
    tokenizer = StandInTokenizer()

    assert "".join(tokenizer.decode([token]) for token in tokenizer.encode(text)) == text


def test_the_stand_in_counts_words_digits_and_chinese_much_as_tokenizers_do():
    counts = [len(StandInTokenizer().encode(text)) for text in ("Check the last invoice.", "20260131", "请检查发票")]

    assert counts == [5, 8, 5]


def test_a_context_that_the_stand_in_counts_fits_its_budget_and_uses_it():
    served = served_for(None)
    budget = Budget(900, history(40), [], served.renderer, served.description.model.layout)
    marker = Marker(1, "0" * 12)

    assert 0.9 * 900 < budget.context_tokens(fold_by_rules(budget, marker), marker, 0) <= 900


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "REMORY_TRITON_URL is not set"),
        ({"REMORY_WITHOUT_ENGINE": "true", "REMORY_TRITON_URL": "127.0.0.1:1"}, "not both"),
        ({"REMORY_WITHOUT_ENGINE": "true", "REMORY_SUMMARY_SOURCE": "actor"}, "cannot go with"),
    ],
)
def test_a_worker_runs_without_an_engine_only_when_plainly_told_to(settings, complaint):
    done = run_python("import worker.app", REMORY_S3_BUCKET="b", REMORY_REDIS_URL="redis://127.0.0.1:1", **settings)

    assert done.returncode == 1
    assert complaint in done.stderr.splitlines()[-1]
