import re
from importlib import import_module

import pytest

import remory
from remory import settings
from tests.support.paths import ROOT


def test_the_manual_lists_exactly_the_settings_that_exist():
    for module in (*ROOT.glob("remory/*/settings.py"), *ROOT.glob("worker/settings.py")):
        import_module(".".join(module.relative_to(ROOT).with_suffix("").parts))
    manual = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    existing = {name.upper() for kind in settings.Settings.__subclasses__() for name in kind.model_fields}

    assert sorted(re.findall(r"^\| `REMORY_(\w+)`", manual, re.MULTILINE)) == sorted(existing)


def test_with_nothing_configured_the_client_says_what_to_do():
    with pytest.raises(remory.ConfigError, match="run `remory up`, or set REMORY_REDIS_URL"):
        remory.Client()


def test_half_a_configuration_names_what_is_missing():
    with pytest.raises(remory.ConfigError, match="REMORY_S3_BUCKET is not set"):
        remory.Client(redis_url="redis://127.0.0.1:1")


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(remory.ConfigError, match="REMORY_S3_BUKET"):
        remory.Client(s3_buket="b")


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (settings.ServiceSettings, "REMORY_REDIS_URL", "amqp://:hunter2@host"),
        (settings.ServiceSettings, "REMORY_REDIS_URL", "redis://:hunter2@127.0.0.1:port/0"),
        (settings.ServiceSettings, "REMORY_REDIS_URL", "redis://:hunter2@127.0.0.1/zero"),
        (settings.ServiceSettings, "REMORY_S3_SECRET_ACCESS_KEY", "hunter2"),
        (settings.ModelSettings, "REMORY_DTYPE", "int4"),
        (settings.ModelSettings, "REMORY_CHUNK_TOKENS", "0"),
        (settings.ModelSettings, "REMORY_MAX_MEMORY", "70GiB"),
        (settings.WorkerSettings, "REMORY_SUMMARY_SOURCE", "endpoint"),
    ],
)
def test_a_bad_value_names_its_variable_and_not_its_content(monkeypatch, kind, name, value):
    monkeypatch.setenv(name, value)

    with pytest.raises(remory.ConfigError, match=name) as caught:
        settings.load(kind)

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("value", "parsed"), [("auto", "auto"), ('{"model": 0, "lm_head": "cpu"}', {"model": 0, "lm_head": "cpu"})]
)
def test_a_device_map_is_a_word_or_json(monkeypatch, value, parsed):
    monkeypatch.setenv("REMORY_DEVICE_MAP", value)

    assert settings.load(settings.ModelSettings).device_map == parsed
