"""The comparison names each kind of break, and lets additions pass. Each case describes real code twice."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import pytest
import typer
from fastapi import FastAPI
from pydantic import Field, create_model

from tests.compatibility import surface
from tests.compatibility.breaks import find_breaks, missing_json_keys


def python_breaks(released, today):
    return find_breaks(dict(surface.describe_value("it", released)), dict(surface.describe_value("it", today)))


def fetch(session, version=1, *, wait=True): ...


async def fetch_async(session, version=1, *, wait=True): ...


@pytest.mark.parametrize(
    ("today", "message"),
    [
        (lambda session, version=1: None, "it > wait is gone"),
        (lambda name, version=1, *, wait=True: None, "it > session is gone"),
        (lambda session, tenant=None, version=1, *, wait=True: None, "it > version: position was 1, and is 2"),
        (lambda session, *, version=1, wait=True: None, "it > version: position was 1, and is not set"),
        (lambda session, /, version=1, *, wait=True: None, "it > session: keyword was true, and is not set"),
        (lambda session, version=2, *, wait=True: None, "it > version: default was 1, and is 2"),
        (lambda session, version, *, wait=True: None, "it > version: required was not set, and is true"),
        (lambda session, version=1, *, wait=True, tenant: None, "it > tenant is new and required"),
        (fetch_async, 'it: kind was "function", and is "async function"'),
    ],
)
def test_a_changed_signature_is_named(today, message):
    assert message in python_breaks(fetch, today)


def test_a_signature_may_gain_defaults_and_optional_arguments():
    assert python_breaks(fetch, lambda session=None, version=1, wait=True, tenant=None, **more: None) == []


class Released(ValueError):
    def __init__(self):
        self.retry_after_s = 1

    @property
    def id(self): ...

    def cancel(self): ...


class Extended(Released, KeyError):
    def retry(self, required): ...


class Reduced(Exception):
    def __init__(self): ...

    def id(self): ...


def test_a_class_may_gain_members_and_bases():
    assert python_breaks(Released, Extended) == []


def test_lost_members_and_bases_are_named():
    assert python_breaks(Released, Reduced) == [
        'it: bases was ["ValueError", "Exception", "BaseException"], and is ["Exception", "BaseException"]',
        "it.cancel is gone",
        'it.id: kind was "attribute", and is "function"',
        "it.retry_after_s is gone",
    ]


class Part(NamedTuple):
    position: int
    text: str


class SwappedPart(NamedTuple):
    text: str
    position: int


@dataclass
class ShortPart:
    position: int


@pytest.mark.parametrize(
    ("part", "message"),
    [(SwappedPart, "it > result > text: position was 1, and is 0"), (ShortPart, "it > result > text is gone")],
)
def test_a_changed_field_of_a_returned_record_is_named(part, message):
    def released() -> list[Part]: ...

    def today() -> list[part]: ...

    assert message in python_breaks(released, today)


def describe_command(function):
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return dict(surface.describe_command("it", typer.main.get_command(app)))


Method = Literal["bm25", "fusion"]


def search(session: str, query: str, method: Method = "bm25"): ...
def renamed_flag(session: str, query: str, ranking: Method = "bm25"): ...
def other_default(session: str, query: str, method: Method = "fusion"): ...
def fewer_choices(session: str, query: str, method: Literal["bm25"] = "bm25"): ...
def swapped_arguments(query: str, session: str, method: Method = "bm25"): ...
def required_flag(session: str, query: str, budget: Annotated[int, typer.Option()], method: Method = "bm25"): ...
def extended(name: str, query: str, budget: int = 1, method: Literal["bm25", "fusion", "dense"] = "bm25"): ...


@pytest.mark.parametrize(
    ("today", "message"),
    [
        (renamed_flag, "it > --method is gone"),
        (other_default, 'it > --method: default was "bm25", and is "fusion"'),
        (fewer_choices, 'it > --method: choices was ["bm25", "fusion"], and is ["bm25"]'),
        (swapped_arguments, "it > argument 1, session, has become it > argument 2"),
        (required_flag, "it > --budget is new and required"),
    ],
)
def test_a_changed_command_is_named(today, message):
    assert message in find_breaks(describe_command(search), describe_command(today))


def test_a_command_may_gain_flags_and_choices():
    assert find_breaks(describe_command(search), describe_command(extended)) == []


BUDGET = {"budget": (int, Field(default=5, ge=1, le=9))}


def describe_route(path="/jobs", status=202, request=BUDGET, job=None):
    app = FastAPI()
    body_model = create_model("Body", **request)
    # Nested, as a page's items are.
    reply_model = create_model("Reply", jobs=(list[create_model("Job", **job or {"id": (str, ...)})], ...))

    @app.post(path, status_code=status, response_model=reply_model)
    def submit(body: body_model): ...

    return dict(surface.routes(app.openapi()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"path": "/compactions"}, "POST /jobs is gone"),
        ({"status": 200}, "POST /jobs > 202 is gone"),
        ({"request": {}}, "request Body > budget is gone"),
        ({"request": BUDGET | {"tools": (str, ...)}}, "request Body > tools is new and required"),
        ({"request": {"budget": (int, 6)}}, "request Body > budget: default was 5, and is 6"),
        ({"request": {"budget": (str, 5)}}, 'request Body > budget: takes was ["integer"], and is ["string"]'),
        ({"request": {"budget": (int, Field(5, ge=2))}}, "request Body > budget: minimum was 1.0, and is 2.0"),
        ({"request": {"budget": (int, Field(5, le=8))}}, "request Body > budget: maximum was 9.0, and is 8.0"),
        ({"job": {"name": (str, ...)}}, "response Job > id is gone"),
        ({"job": {"id": (str, "")}}, "response Job > id: always was true, and is not set"),
        ({"job": {"id": (str | None, ...)}}, 'response Job > id: gives was ["string"], and is ["string", "null"]'),
    ],
)
def test_a_changed_route_is_named(change, message):
    assert message in find_breaks(describe_route(), describe_route(**change))


def test_a_route_may_gain_optional_request_fields_and_any_response_fields():
    request = {"budget": (int | None, 5), "tools": (str, "")}
    today = describe_route(request=request, job={"id": (str, ...), "status": (str, ...)})

    assert find_breaks(describe_route(), today) == []


@pytest.mark.parametrize(
    ("part", "name"),
    [
        (surface.settings, "settings > REMORY_LEASE_S"),
        (surface.chart_values, "chart worker.replicas"),
        (surface.metrics, "metric remory_jobs"),
        (surface.programs, "$ python -m worker.sweeper"),
    ],
)
def test_a_lost_setting_value_metric_or_program_is_named(part, name):
    released = dict(part())
    today = {each: facts for each, facts in released.items() if each != name}

    assert find_breaks(released, today) == [f"{name} is gone"]


def test_a_lost_json_key_is_named_at_any_depth():
    row = {"session": "a", "version": 1, "num_soft_tokens": 0, "updated_at": None, "added": True}
    short_row = {key: value for key, value in row.items() if key != "version"}

    assert missing_json_keys("sessions", {"sessions": [row]}) == []
    assert missing_json_keys("sessions", {"sessions": [row, short_row]}) == ["sessions.version"]
    assert "sessions" in missing_json_keys("sessions", {"rows": [row]})
