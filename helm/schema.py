"""Writes the chart's values.schema.json from its values.yaml and the code's settings: `python -m helm.schema`."""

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

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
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
    "image.*[nN]ame": {"type": "string", "pattern": "^[^:@]+$"},
    "trial.*.image": {"type": "string", "pattern": ":[^/]+$", "not": {"pattern": ":latest$"}},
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
    **dict.fromkeys(["keda.triton.minReplicas", "*.maxReplicas", "*.concurrency", "*Seconds"], _POSITIVE),
    **dict.fromkeys(["*[lL]abels", "*[aA]nnotations", "*.nodeSelector"], _STRINGS),
    **dict.fromkeys(["*.extra*", "*.tolerations", "*From"], _OBJECTS),
    **dict.fromkeys(["*.key", "*.urlKey", "s3.*Key"], {"type": "string"} | _FILLED),
}

# While a switch has this value, these values must fit these schemas.
_CONDITIONS: list[tuple[str, bool, dict[str, Schema]]] = [
    ("trial.enabled", False, {"redis.existingSecret": _FILLED, "s3.bucket": _FILLED}),
    ("trial.enabled", True, {"redis.existingSecret": _EMPTY, "s3.bucket": _EMPTY}),
    ("gateway.ingress.enabled", True, {"gateway.ingress.host": _FILLED, "gateway.enabled": {"const": True}}),
    ("keda.worker.enabled", True, {"keda.prometheusUrl": _FILLED}),
    ("keda.triton.enabled", True, {"keda.prometheusUrl": _FILLED}),
]

_ALL = ("triton", "worker", "gateway")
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
    *("actor", "actor_revision", "checkpoint", "checkpoint_revision", "embedder", "embedder_revision"),
    *("redis_sentinels", "s3_bucket", "s3_endpoint_url", "s3_region", "s3_access_key_id", "s3_encryption"),
    *("s3_kms_key_id", "triton_url", "metrics_host", "metrics_port", "drain_timeout_s", "summary_url"),
    *("summary_model", "api_keys_file", "upstream_url", "gateway_drain_s"),
}


def schema_text() -> str:
    schema = _describe(yaml.safe_load((CHART / "values.yaml").read_text()), "")
    # Helm adds it when the chart is another's dependency.
    schema["properties"]["global"] = {"type": "object"}
    schema["allOf"] = [
        {"if": _at(switch, {"const": value}), "then": {"allOf": [_at(*each) for each in needs.items()]}}
        for switch, value, needs in _CONDITIONS
    ]
    return json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", **schema}, indent=2) + "\n"


def _describe(default: Any, path: str) -> Schema:
    if path.endswith(".settings"):
        names = _free_settings(path.removesuffix(".settings"))
        return {"type": "object", "additionalProperties": False, "properties": dict.fromkeys(sorted(names), True)}
    if rule := next((rule for pattern, rule in _RULES.items() if fnmatchcase(path, pattern)), None):
        return rule
    schema: Schema = {"type": _TYPES[type(default)]}
    if type(default) is int:
        schema["minimum"] = 0
    if isinstance(default, dict) and default:
        properties = {name: _describe(value, f"{path}.{name}".lstrip(".")) for name, value in default.items()}
        # Helm drops a value that is set to null, which is how a default list or map is emptied.
        required = [name for name in properties if name not in ("tolerations", "labels")]
        schema |= {"additionalProperties": False, "required": required, "properties": properties}
    return schema


def setting_names() -> set[str]:
    """Of every setting that a pod could read."""
    return {f"REMORY_{name.upper()}" for component in _ALL for name in _fields(component)}


def _free_settings(component: str) -> Iterator[str]:
    """Secrets are left out, since Helm stores and shows values as they are."""
    for name, field in _fields(component).items():
        if name not in _SET_BY_THE_CHART and SecretStr not in get_args(field.annotation):
            yield f"REMORY_{name.upper()}"


def _fields(component: str) -> dict[str, FieldInfo]:
    kinds = (kind for kind in Settings.__subclasses__() if component in _READERS.get(kind.__name__, _ALL))
    return {name: field for kind in kinds for name, field in kind.model_fields.items()}


def _at(path: str, schema: Schema) -> Schema:
    for name in reversed(path.split(".")):
        schema = {"properties": {name: schema}}
    return schema


if __name__ == "__main__":
    SCHEMA_FILE.write_text(schema_text())
