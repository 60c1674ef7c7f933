r"""An agent that uses REMORY through the proxy, and so needs only an address and a header.

Start vLLM and the proxy, and then run this file with the address that the proxy prints:

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8000 \
        --revision 12fd25f77366fa6b3b4b768ec3050bf629380bac \
        --enable-prompt-embeds
    REMORY_PROXY_THRESHOLD=1200 remory proxy --upstream http://127.0.0.1:8000/v1
    python examples/proxy.py BASE_URL [KEY]
"""

import sys
import uuid
from typing import Any

import openai

SYSTEM_PROMPT = "You watch a build. Say briefly whether it is well."


def build_log(build: int) -> str:
    return "".join(f"tests/test_part{index}.py passed in build {build}\n" for index in range(8))


def main() -> None:
    proxy_url = sys.argv[1]
    api_key = sys.argv[2] if len(sys.argv) > 2 else "unused"

    # The header tells the proxy which requests belong to one conversation.
    headers = {"X-Remory-Session": f"proxy-{uuid.uuid4()}"}
    client = openai.OpenAI(base_url=proxy_url, api_key=api_key, default_headers=headers)
    model = client.models.list().data[0].id

    history: list[Any] = [{"role": "system", "content": SYSTEM_PROMPT}]
    for build in range(1, 21):
        history.append({"role": "user", "content": build_log(build)})

        # The agent sends its whole history, and the proxy compacts it. The raw response is
        # needed only to read the header that is printed below.
        response = client.chat.completions.with_raw_response.create(
            model=model, messages=history, max_tokens=16
        )
        reply = response.parse()
        history.append({"role": "assistant", "content": reply.choices[0].message.content})

        prompt_tokens = reply.usage.prompt_tokens if reply.usage else None
        soft_tokens = response.headers.get("X-Remory-Soft-Tokens", 0)
        print(f"build {build}: {prompt_tokens} prompt tokens, {soft_tokens} of them soft")


if __name__ == "__main__":
    main()
