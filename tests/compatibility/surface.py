"""Describes the public surface of the installed code. Run as a script, it prints that as JSON.

The description maps each public name to the facts that a program may rely on, which `breaks.py` explains.
A part is named after its owner, as in "remory.Client.fetch > version".

This file also runs under a release's own Python, so it imports nothing from `tests` and names no private module.
"""

import dataclasses
import inspect
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from typing import get_args, get_type_hints

import httpx
import typer
import yaml
from pydantic_settings import BaseSettings

import remory

ROOT = Path(remory.__file__).parents[1]
PUBLIC_MODULES = ("remory", "remory.langchain", "remory.training")
# Their constructors take private types, so users get them from a client.
HANDED_OUT = ("Job", "Research", "AsyncJob", "AsyncResearch", "Memory", "Context")
RUN_BY_NAME = (
    "remory",
    "remory.engine.probe",
    "worker.smoke",
    "worker.sweeper",
    "benchmarks",
    "benchmarks.device",
    "helm.schema",
)
CELERY_APP = "worker.app"
# The chart passes these on whole, so their keys belong to Kubernetes.
PASSED_ON = ("resources", "podSecurityContext", "labels")


def describe():
    surface = {}
    # The gateway starts while the rest is read.
    with _gateway() as read_openapi:
        for part in (python_names, error_types, tools, commands, programs, settings, chart_values, metrics):
            surface.update(part())
        surface.update(routes(read_openapi()))
    # The facts become what they are once recorded: tuples become lists, and paths become text.
    return json.loads(json.dumps(surface, default=_as_text))


def python_names():
    for module in map(import_module, PUBLIC_MODULES):
        for name in module.__all__:
            yield from describe_value(f"{module.__name__}.{name}", getattr(module, name))


def describe_value(name, value):
    if inspect.isclass(value):
        yield from _class(name, value)
    elif callable(value):
        yield from _function(name, value)
        yield from _returned_fields(f"{name} > result", get_type_hints(value).get("return"))
    else:
        yield name, {"kind": "attribute"}


def _class(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:] if _is_public_base(base)]
    yield name, {"kind": "class", "bases": bases}
    if inspect.isfunction(cls.__init__) and cls.__name__ not in HANDED_OUT:
        yield from _arguments(name, inspect.signature(cls))
    yield from _members(f"{name}.", cls)


def _is_public_base(base):
    return base.__name__ not in ("object", "Generic", "ABC") and not base.__name__.startswith("_")


def _members(prefix, cls):
    """Fields, properties and what `self` is given are all attributes, since a caller cannot tell them apart."""
    names = set(_fields(cls))
    for owner in cls.__mro__:
        if _package(owner) == _package(cls):
            names.update(vars(owner))
            names.update(re.findall(r"\bself\.(\w+) = ", inspect.getsource(owner)))
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(cls, name, None)
        if callable(member):
            needs_self = inspect.isfunction(inspect.getattr_static(cls, name))
            yield from _function(prefix + name, member, needs_self)
        elif name in getattr(cls, "_fields", ()):
            yield prefix + name, {"kind": "attribute", "position": cls._fields.index(name)}
        else:
            yield prefix + name, {"kind": "attribute"}
    for name, hint in _fields(cls).items():
        yield from _returned_fields(prefix + name, hint)


def _package(cls):
    return cls.__module__.partition(".")[0]


def _fields(cls):
    """The types of a dataclass's or a named tuple's fields."""
    return get_type_hints(cls) if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields") else {}


def _returned_fields(name, hint):
    """A record that is not exported may change its name, but not the fields that callers read."""
    for inner in get_args(hint):
        yield from _returned_fields(name, inner)
    if inspect.isclass(hint) and _fields(hint) and hint.__name__ not in remory.__all__:
        yield from _members(f"{name} > ", hint)


def _function(name, function, needs_self=False):
    yield name, {"kind": "async function" if inspect.iscoroutinefunction(function) else "function"}
    signature = inspect.signature(function)
    if needs_self:
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    yield from _arguments(name, signature)


def _arguments(owner, signature):
    for position, argument in enumerate(signature.parameters.values()):
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            yield f"{owner} > {'*' if argument.kind is argument.VAR_POSITIONAL else '**'}", {}
            continue
        facts = {"required": True} if argument.default is argument.empty else {"default": argument.default}
        if argument.kind is not argument.KEYWORD_ONLY:
            facts["position"] = position
        if argument.kind is not argument.POSITIONAL_ONLY:
            facts["keyword"] = True
        yield f"{owner} > {argument.name}", facts


def error_types():
    """The names that job records, replies and `--json` hold as `error_type`, exported or not."""
    for name, value in vars(sys.modules[remory.RemoryError.__module__]).items():
        if inspect.isclass(value) and issubclass(value, remory.RemoryError):
            yield f"error_type {name}", {}


def tools():
    for tool in remory.archive_tools():
        name = f"tool {tool['function']['name']}"
        yield name, {}
        yield from _input_fields(name, tool["function"]["parameters"])


def command_line():
    """The Typer application behind the installed `remory` command."""
    script = distribution("remory-service").entry_points["remory"]
    return import_module(script.module).app


def commands():
    return describe_command("$ remory", typer.main.get_command(command_line()))


def describe_command(name, command):
    yield name, {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        facts = {"required": True} if parameter.required else {"default": parameter.default}
        facts["choices"] = parameter.type_descriptor.choices
        facts["minimum"] = parameter.min
        facts["maximum"] = parameter.max
        facts = {fact: value for fact, value in facts.items() if value is not None or fact == "default"}
        if parameter in arguments:
            # Nobody types an argument's name, so its place identifies it.
            yield f"{name} > argument {arguments.index(parameter) + 1}", facts | {"name": parameter.name}
            continue
        facts["kind"] = "switch" if parameter.is_flag else "option"
        if parameter.multiple:
            facts["repeats"] = True
        for flag in [*parameter.opts, *parameter.secondary_opts]:
            yield f"{name} > {flag}", facts
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{name} {word}", subcommand)


def programs():
    """They are read and not imported, since some of them start things."""
    for name in RUN_BY_NAME:
        path = ROOT / name.replace(".", "/")
        file = path.with_suffix(".py")
        if (path / "__main__.py").exists() or (file.exists() and '__name__ == "__main__"' in file.read_text()):
            yield f"$ python -m {name}", {}
    if (ROOT / CELERY_APP.replace(".", "/")).with_suffix(".py").exists():
        yield f"$ celery --app {CELERY_APP}", {}


def settings():
    yield "settings", {}
    for path in _source_files():
        if re.search(r"^class \w+\(\w*Settings\)", path.read_text(), re.MULTILINE):
            import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    for kind in sorted(subclasses(BaseSettings), key=lambda kind: kind.__name__):
        if kind.model_config["env_prefix"] != "REMORY_":
            continue
        schemas = kind.model_json_schema()["properties"]
        for name, field in kind.model_fields.items():
            facts = _input_facts(schemas[name], field.is_required())
            if not field.is_required():
                facts["default"] = field.get_default(call_default_factory=True)
            # `Client` takes the services' settings as keywords too.
            if "redis_url" in kind.model_fields:
                facts["keyword"] = True
            yield f"settings > REMORY_{name.upper()}", facts


def subclasses(cls):
    return {found for child in cls.__subclasses__() for found in (child, *subclasses(child))}


def chart_values():
    def walk(prefix, values):
        for key, value in values.items():
            if isinstance(value, dict) and value and key not in PASSED_ON:
                yield from walk(f"{prefix}{key}.", value)
            else:
                yield prefix + key, {"kind": type(value).__name__}

    return walk("chart ", yaml.safe_load((ROOT / "helm" / "remory" / "values.yaml").read_text()))


def metrics():
    """They are read from the source, since the worker and the engine serve theirs only beside real services."""
    for path in _source_files():
        source = path.read_text()
        if "metrics" in path.name or "prometheus_client" in source:
            for name in re.findall(r'"(remory_[a-z_]+)"', source):
                yield f"metric {name}", {}


def _source_files():
    return sorted([*(ROOT / "remory").rglob("*.py"), *(ROOT / "worker").rglob("*.py")])


def routes(document):
    """Each route of an OpenAPI document, and then each schema that it takes or gives."""
    operations = [
        (f"{method.upper()} {path}", operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    for name, operation in operations:
        yield from _route(name, operation)
    schemas = document["components"]["schemas"]
    for name in _schemas_within([operation.get("requestBody") for _, operation in operations], schemas):
        yield f"request {name}", {}
        yield from _input_fields(f"request {name}", schemas[name])
    for name in _schemas_within([operation["responses"] for _, operation in operations], schemas):
        yield f"response {name}", {}
        for field, schema in schemas[name].get("properties", {}).items():
            always = {"always": True} if field in schemas[name].get("required", ()) else {}
            yield f"response {name} > {field}", {"gives": _types(schema), **always}


def _route(name, operation):
    yield name, {"operation": operation["operationId"]}
    for parameter in operation.get("parameters", ()):
        facts = _input_facts(parameter["schema"], parameter.get("required"))
        yield f"{name} > {parameter['in']} {parameter['name']}", facts
    body = operation.get("requestBody", {})
    for media_type, content in body.get("content", {}).items():
        yield f"{name} > body {media_type}", _input_facts(content["schema"], body.get("required"))
    for status, response in operation["responses"].items():
        contents = response.get("content", {}).items()
        types = [f"{media_type} {kind}" for media_type, each in contents for kind in _types(each.get("schema", {}))]
        yield f"{name} > {status}", {"gives": types} if types else {}


def _schemas_within(value, schemas):
    """The names of the schemas that `value` refers to, directly or through others."""
    found = set()
    waiting = [value]
    while waiting:
        names = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(waiting.pop()))) - found
        found |= names
        waiting += [schemas[name] for name in names]
    return sorted(found)


def _input_fields(owner, schema):
    for name, field in schema.get("properties", {}).items():
        yield f"{owner} > {name}", _input_facts(field, name in schema.get("required", ()))


def _input_facts(schema, is_required):
    facts = {"takes": _types(schema)}
    if is_required:
        facts["required"] = True
    else:
        # An OpenAPI document leaves out a default of None.
        facts["default"] = schema.get("default")
    for option in schema.get("anyOf", [schema]):
        facts |= {limit: option[limit] for limit in ("minimum", "maximum") if limit in option}
        if "enum" in option:
            facts["choices"] = option["enum"]
    return facts


def _types(schema):
    if "anyOf" in schema:
        return [kind for option in schema["anyOf"] for kind in _types(option)]
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if "items" in schema:
        return [f"array of {kind}" for kind in _types(schema["items"])]
    return [schema.get("type", "any")]


@contextmanager
def _gateway():
    """Start `remory serve`, and yield a function that reads its OpenAPI document."""
    with socket.socket() as no_service, tempfile.TemporaryFile() as log:
        # Redis and S3 are given a port that is held and never listens. The document needs neither.
        no_service.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{no_service.getsockname()[1]}"
        variables = {name: value for name, value in os.environ.items() if not name.startswith("REMORY_")}
        variables |= {
            "AWS_EC2_METADATA_DISABLED": "true",
            "REMORY_API_KEYS": json.dumps({"key-of-acme": "acme"}),
            "REMORY_REDIS_URL": f"redis://{address}",
            "REMORY_S3_ENDPOINT_URL": f"http://{address}",
            "REMORY_S3_BUCKET": "unused",
            "REMORY_S3_REGION": "us-east-1",
            "REMORY_S3_ACCESS_KEY_ID": "unused",
            "REMORY_S3_SECRET_ACCESS_KEY": "unused",
        }
        command = [sys.executable, "-m", "remory", "serve", "--port", "0", "--json"]

        def read_openapi():
            line = server.stdout.readline()
            if b'"url"' not in line:
                log.seek(0)
                raise RuntimeError(f"`remory serve --json` printed no url: {line.decode()}{log.read().decode()}")
            url = f"{json.loads(line)['url']}/openapi.json"
            reply = httpx.get(url, headers={"Authorization": "Bearer key-of-acme"}, timeout=60, trust_env=False)
            return reply.raise_for_status().json()

        # `-m` looks in the working folder first, which must not be another checkout.
        with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=log) as server:
            try:
                yield read_openapi
            finally:
                server.kill()


def _as_text(default):
    if isinstance(default, Path) and default.is_relative_to(Path.home()):
        return f"~/{default.relative_to(Path.home())}"
    return "a function" if callable(default) else str(default)


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
