"""The Responses API's tools as the functions of chat completions."""

from collections.abc import Iterator

from remory.history.formats.fields import Record, child, children, required, tag, text
from remory.history.messages import Tool

_DEFAULT_NAMESPACE = "functions"
_INPUT_ONLY = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


def flat_name(named: Record) -> str:
    """Name a tool or a call for chat completions, which has no namespaces."""
    name = required(named, "name", str)
    namespace = text(named, "namespace")
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace.rstrip('_')}__{name}"


def flat_tools(fields: Record) -> Iterator[Record]:
    """Yield the request's tools, and those that its input adds. Each names its own namespace."""
    items = fields.get("input")
    added = (
        [item for item in items if tag(item) == "additional_tools"]
        if isinstance(items, list)
        else []
    )
    for holder in (fields, *added):
        for tool in children(holder, "tools"):
            if tag(tool) == "namespace":
                namespace = {"namespace": required(tool, "name", str)}
                yield from (member | namespace for member in children(tool, "tools"))
            else:
                yield tool


def chat_tools(fields: Record) -> tuple[list[Tool], list[str]]:
    tools = []
    unsupported = []
    for tool in flat_tools(fields):
        if tag(tool) == "function":
            kept = ("description", "parameters", "strict")
            function = {name: tool[name] for name in kept if tool.get(name)}
        elif tag(tool) == "custom":
            function = {"description": _custom_description(tool), "parameters": _INPUT_ONLY}
        else:
            unsupported.append(f"the tool {tag(tool)}")
            continue
        tools.append({"type": "function", "function": {"name": flat_name(tool), **function}})
    return tools, unsupported


def _custom_description(tool: Record) -> str:
    """A custom tool takes free text. Its grammar cannot be enforced here, so the model is told."""
    grammar = text(child(tool, "format"), "definition")
    lines = [text(tool, "description"), "Put the whole text into the argument `input`."]
    if grammar:
        lines.append(f"It must follow this grammar:\n{grammar}")
    return "\n".join(line for line in lines if line)
