"""Tool definitions of other APIs, in OpenAI's form."""

from typing import Any

from remory.history.formats.fields import tag


def as_openai_tool(tool: Any) -> Any:
    """Convert another API's tool definition. Anything else comes back as it is."""
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    if "input_schema" in tool:
        function = {key: tool[key] for key in ("name", "description") if key in tool}
        return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}
    if "name" not in tool and tag(tool) not in ("", "function"):
        # A provider's built-in tool has a type and no name.
        return {"type": "function", "function": {"name": tool["type"]}}
    return tool


def wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """Add OpenAI chat's outer object, which the old `functions` and the Responses API lack."""
    if "function" in tool:
        return tool
    return {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
