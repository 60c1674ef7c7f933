"""Tool definitions of other APIs, in OpenAI's form."""

from typing import Any

from remory.history.formats.fields import child, tag


def as_openai_tool(tool: Any) -> Any:
    """Convert another API's tool definition. Anything else comes back as it is."""
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    if "toolSpec" in tool:
        spec = child(tool, "toolSpec")
        return as_openai_tool(spec | {"input_schema": child(spec, "inputSchema", "json")})
    if "systemTool" in tool:
        return {"type": "function", "function": child(tool, "systemTool")}
    if "input_schema" in tool:
        function = {key: tool[key] for key in ("name", "description") if key in tool}
        return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}
    if "name" not in tool and tag(tool) not in ("", "function"):
        # A provider's built-in tool has a type and no name.
        return {"type": "function", "function": {"name": tool["type"]}}
    return tool


def is_cache_mark(tool: Any) -> bool:
    """Tell whether an item in a list of tools is one of Converse's cache marks, and no tool."""
    return isinstance(tool, dict) and tool.keys() == {"cachePoint"}


def wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """Add OpenAI chat's outer object, which the old `functions` and the Responses API lack."""
    if "function" in tool:
        return tool
    return {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
