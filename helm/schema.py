"""Writes the chart's values.schema.json from its values.yaml and the code's settings.

Run it as `python -m helm.schema`.
"""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, get_args

import yaml  # type: ignore[import-untyped]
from pydantic import SecretStr
from pydantic.fields import FieldInfo

from remory.settings import Settings

Schema = dict[str, Any]

CHART = Path(__file__).parent / "remory"
SCHEMA_FILE = CHART / "values.schema.json"

_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_FILLED: Schema = {"minLength": 1}
_EMPTY: Schema = {"maxLength": 0}
_OBJECTS: Schema = {"type": "array", "items": {"type": "object"}}
_STRINGS: Schema = {"type": "object", "additionalProperties": {"type": "string"}}
_AMOUNTS: Schema = {"type": "object", "additionalProperties": {"type": ["string", "number"]}}
_POSITIVE: Schema = {"type": "integer", "minimum": 1}

# A value is of its default's type unless a pattern here matches its path. The first match counts.
_RULES: dict[str, Schema] = {
    "image.*[tT]ag": {"type": "string", "not": {"pattern": "^latest$"}},
    "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    "image.pullSecrets": {"type": "array", "items": {"type": "string"}},
    # A name has no tag and no digest.
    "image.*[nN]ame": {"type": "string", "pattern": "^[^:@]+$"},
    # These end in a tag. A colon before the last slash would be a registry's port.
    "trial.*.image": {"type": "string", "pattern": ":[^/]+$", "not": {"pattern": ":latest$"}},
    # Each is HOST:PORT.
    "redis.sentinels": {"type": "array", "items": {"type": "string", "pattern": r"^[\w.-]+:\d+$"}},
    "s3.encryption": {"enum": ["", "AES256", "aws:kms", "aws:kms:dsse"]},
    "*[uU]rl": {"type": "string", "pattern": "^(https?://.+)?$"},
    "podSecurityContext": {"type": "object"},
    "triton.cache.accessMode": {"enum": ["ReadWriteOnce", "ReadWriteMany"]},
    "gateway.service.type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
    "gateway.service.port": _POSITIVE | {"maximum": 65535},
    "*.resources": {
        "type": "object",
        "additionalProperties": False,
        "properties": {"requests": _AMOUNTS, "limits": _AMOUNTS, "claims": _OBJECTS},
    },
    "keda.triton.busyShare": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    "keda.*PerReplica": {"type": "number", "exclusiveMinimum": 0},
    **dict.fromkeys(
        ["keda.triton.minReplicas", "*.maxReplicas", "*.concurrency", "*Seconds"], _POSITIVE
    ),
    **dict.fromkeys(["*[lL]abels", "*[aA]nnotations", "*.nodeSelector"], _STRINGS),
    **dict.fromkeys(["*.extra*", "*.tolerations", "*From"], _OBJECTS),
    **dict.fromkeys(["*.key", "*.urlKey", "s3.*Key"], {"type": "string"} | _FILLED),
}

# While a switch has this value, these values must fit these schemas.
_CONDITIONS: list[tuple[str, bool, dict[str, Schema]]] = [
    ("trial.enabled", False, {"redis.existingSecret": _FILLED, "s3.bucket": _FILLED}),
    ("trial.enabled", True, {"redis.existingSecret": _EMPTY, "s3.bucket": _EMPTY}),
    (
        "gateway.ingress.enabled",
        True,
        {"gateway.ingress.host": _FILLED, "gateway.enabled": {"const": True}},
    ),
    ("keda.worker.enabled", True, {"keda.prometheusUrl": _FILLED}),
    ("keda.triton.enabled", True, {"keda.prometheusUrl": _FILLED}),
]

_COMPONENTS = ("triton", "worker", "gateway")
# The components that read each class of settings. One that is not named here is allowed in all.
_READERS = {
    "LocalSettings": (),
    "ServiceSettings": ("worker", "gateway"),
    "ModelSettings": ("triton",),
    "EmbedderSettings": ("triton",),
    "WorkerSettings": ("worker",),
    "IntakeSettings": ("worker",),
    "RecallSettings": ("worker", "gateway"),
    "GatewaySettings": ("gateway",),
}
# These have values of their own, or must agree with the pod's ports and grace period.
_SET_BY_THE_CHART = {
    "actor",
    "actor_revision",
    "api_keys_file",
    "checkpoint",
    "checkpoint_revision",
    "drain_timeout_s",
    "embedder",
    "embedder_revision",
    "gateway_drain_s",
    "metrics_host",
    "metrics_port",
    "redis_sentinels",
    "s3_access_key_id",
    "s3_bucket",
    "s3_encryption",
    "s3_endpoint_url",
    "s3_kms_key_id",
    "s3_region",
    "summary_model",
    "summary_url",
    "triton_url",
    "upstream_url",
    "without_engine",
}
_OPTIONAL = (
    # Helm drops a value that is set to null, which is how a default list or map is emptied.
    "tolerations",
    "labels",
    # `helm upgrade --reuse-values` leaves out a value that the installed chart did not have.
    "withoutEngine",
)


def schema_text() -> str:
    """Return what values.schema.json should hold."""
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **_describe(values, "")}
    # Helm adds this value when the chart is another's dependency.
    schema["properties"]["global"] = {"type": "object"}
    schema["allOf"] = [_condition(switch, value, needs) for switch, value, needs in _CONDITIONS]
    return json.dumps(schema, indent=2) + "\n"


def setting_names() -> set[str]:
    """Return the environment variable of every setting that a pod could read."""
    return {_variable(name) for component in _COMPONENTS for name in _fields(component)}


def _describe(default: Any, path: str) -> Schema:
    """Return the schema of the value at a dotted path, given its default in values.yaml."""
    if path.endswith(".settings"):
        names = sorted(_free_settings(path.removesuffix(".settings")))
        allowed = dict.fromkeys(names, True)
        return {"type": "object", "additionalProperties": False, "properties": allowed}
    for pattern, rule in _RULES.items():
        if fnmatchcase(path, pattern):
            return rule
    schema: Schema = {"type": _TYPES[type(default)]}
    if type(default) is int:
        schema["minimum"] = 0
    if isinstance(default, dict) and default:
        prefix = f"{path}." if path else ""
        properties = {name: _describe(value, f"{prefix}{name}") for name, value in default.items()}
        required = [name for name in properties if name not in _OPTIONAL]
        schema |= {"additionalProperties": False, "required": required, "properties": properties}
    return schema


def _condition(switch: str, value: bool, needs: dict[str, Schema]) -> Schema:
    requirements = [_at(path, schema) for path, schema in needs.items()]
    return {"if": _at(switch, {"const": value}), "then": {"allOf": requirements}}


def _at(path: str, schema: Schema) -> Schema:
    """Return a schema of all the values that applies `schema` to the one at a dotted path."""
    for name in reversed(path.split(".")):
        schema = {"properties": {name: schema}}
    return schema


def _free_settings(component: str) -> Iterator[str]:
    """Yield the variables that a component's `settings` may hold.

    Secrets are left out, since Helm stores and shows values as they are.
    """
    for name, field in _fields(component).items():
        if name not in _SET_BY_THE_CHART and SecretStr not in get_args(field.annotation):
            yield _variable(name)


def _fields(component: str) -> dict[str, FieldInfo]:
    """Return the settings that a component reads, by name."""
    fields: dict[str, FieldInfo] = {}
    for settings_class in Settings.__subclasses__():
        if component in _READERS.get(settings_class.__name__, _COMPONENTS):
            fields |= settings_class.model_fields
    return fields


def _variable(setting: str) -> str:
    return f"REMORY_{setting.upper()}"


if __name__ == "__main__":
    SCHEMA_FILE.write_text(schema_text())
