"""The official MCP client, on `/mcp` and on `remory mcp`."""

import asyncio
import sys
from contextlib import asynccontextmanager

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


@asynccontextmanager
async def over_http(gateway, key="key-of-acme", session=None, mode="auto"):
    headers = {"Authorization": f"Bearer {key}"} | ({"X-Remory-Session": session.encode()} if session else {})
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120) as http,
        Client(streamable_http_client(f"{gateway.url}/mcp", http_client=http), mode=mode) as client,
    ):
        yield client


def over_stdio(stack, *flags):
    command = StdioServerParameters(command=sys.executable, args=["-m", "remory", "mcp", *flags], env=stack.environment)
    return Client(command)


def replies(connection, *calls):
    """Make the calls, each a name and its arguments. A refusal's text is given as `refused: ...`."""

    async def make_calls():
        async with connection as client:
            return [await client.call_tool(*call) for call in calls]

    return [("refused: " if each.is_error else "") + each.content[0].text for each in asyncio.run(make_calls())]
