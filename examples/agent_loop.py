r"""An agent with a loop of its own, which compacts in the background and sends its memory to vLLM.

Start vLLM and REMORY, and then run this file:

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8000 \
        --revision 12fd25f77366fa6b3b4b768ec3050bf629380bac \
        --enable-prompt-embeds
    remory up
    python examples/agent_loop.py http://127.0.0.1:8000/v1
"""

import sys
import uuid
from typing import Any

import openai

import remory

THRESHOLD = 1100  # A prompt with more tokens than this starts a compaction.
BUDGET = 800  # The compacted context must fit in this many tokens.


def question(day: int) -> str:
    invoices = "".join(f"Invoice {day}{index} is paid.\n" for index in range(8))
    return f"The statement of day {day}:\n{invoices}Is any invoice open?"


def main() -> None:
    vllm = openai.OpenAI(base_url=sys.argv[1], api_key="unused")
    model = vllm.models.list().data[0].id
    client = remory.Client()
    session = f"loop-{uuid.uuid4()}"

    # The agent keeps its whole history. Only the prompt that it sends gets shorter.
    history: list[Any] = [{"role": "system", "content": "Answer in one line."}]
    job = None
    for day in range(1, 21):
        history.append({"role": "user", "content": question(day)})

        # If the last step started a compaction, wait for it. An agent with more room in its
        # context would not wait, and would only fetch the latest memory.
        memory = job.result(timeout=600) if job else client.fetch(session)

        # The memory replaces the old messages with a summary and soft tokens.
        messages: list[Any] = memory.apply(history).for_vllm(model) if memory else history
        reply = vllm.chat.completions.create(model=model, messages=messages, max_tokens=16)
        history.append({"role": "assistant", "content": reply.choices[0].message.content})

        # `compact` returns as soon as the job is queued, and a worker does the rest.
        prompt_tokens = reply.usage.prompt_tokens if reply.usage else 0
        job = client.compact(session, history, budget=BUDGET) if prompt_tokens > THRESHOLD else None

        soft_tokens = len(memory.soft_tokens) if memory else 0
        print(f"day {day}: {prompt_tokens} prompt tokens, {soft_tokens} of them soft")

    client.delete(session)


if __name__ == "__main__":
    main()
