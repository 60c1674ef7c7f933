"""An agent's own loop: it compacts in the background, and sends its memory to vLLM.

vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8000 --enable-prompt-embeds
remory up
python examples/agent_loop.py http://127.0.0.1:8000/v1
"""

import sys
import uuid
from typing import Any

import openai

import remory

THRESHOLD, BUDGET = 1100, 800

vllm, client = openai.OpenAI(base_url=sys.argv[1], api_key="unused"), remory.Client()
model, session = vllm.models.list().data[0].id, f"loop-{uuid.uuid4()}"
history: list[Any] = [{"role": "system", "content": "Answer in one line."}]
job = None

for day in range(1, 21):
    lines = "".join(f"Invoice {day}{index} is paid.\n" for index in range(8))
    history.append({"role": "user", "content": f"The statement of day {day}:\n{lines}Is any invoice open?"})
    # A job has had one step's time. An agent with more room would not wait, and only fetch.
    memory = job.result(timeout=600) if job else client.fetch(session)
    messages: list[Any] = memory.apply(history).for_vllm(model) if memory else history

    reply = vllm.chat.completions.create(model=model, messages=messages, max_tokens=16)
    history.append({"role": "assistant", "content": reply.choices[0].message.content})
    tokens = reply.usage.prompt_tokens if reply.usage else 0
    job = client.compact(session, history, budget=BUDGET) if tokens > THRESHOLD else None
    print(f"day {day}: {tokens} prompt tokens, {len(memory.soft_tokens) if memory else 0} of them soft")

client.delete(session)
