"""An agent that knows nothing of REMORY but an address and a header.

vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8000 --enable-prompt-embeds
remory up
REMORY_UPSTREAM_URL=http://127.0.0.1:8000/v1 REMORY_PROXY_THRESHOLD=1200 remory serve --port 8080
python examples/proxy.py http://127.0.0.1:8080/v1 [KEY]
"""

import sys
import uuid
from typing import Any

import openai

key = sys.argv[2] if len(sys.argv) > 2 else "unused"
agent = openai.OpenAI(base_url=sys.argv[1], api_key=key, default_headers={"X-Remory-Session": f"proxy-{uuid.uuid4()}"})
model = agent.models.list().data[0].id
history: list[Any] = [{"role": "system", "content": "You watch a build. Say briefly whether it is well."}]

for build in range(1, 21):
    log = "".join(f"tests/test_part{index}.py passed in build {build}\n" for index in range(8))
    history.append({"role": "user", "content": log})
    raw = agent.chat.completions.with_raw_response.create(model=model, messages=history, max_tokens=16)
    reply, soft = raw.parse(), raw.headers.get("X-Remory-Soft-Tokens", 0)
    history.append({"role": "assistant", "content": reply.choices[0].message.content})
    print(f"build {build}: {reply.usage and reply.usage.prompt_tokens} prompt tokens, {soft} of them soft")
