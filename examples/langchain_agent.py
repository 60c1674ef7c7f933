r"""A LangChain agent whose history is compacted as it goes, and that can search its old messages.

Start vLLM and REMORY, and then run this file:

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8000 \
        --revision 12fd25f77366fa6b3b4b768ec3050bf629380bac \
        --enable-prompt-embeds --enable-auto-tool-choice --tool-call-parser hermes
    remory up
    python examples/langchain_agent.py http://127.0.0.1:8000/v1
"""

import os
import sys
import uuid

from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from openai import OpenAI
from pydantic import SecretStr

from remory.langchain import RemoryMiddleware

THRESHOLD = 1400  # A prompt with more tokens than this starts a compaction.

# The example sends no traces to LangSmith, whatever your environment says.
os.environ |= {
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
}


def question(week: int) -> str:
    orders = "".join(f"Order {week}{index} has shipped.\n" for index in range(8))
    return f"{orders}Is any late?"


def main() -> None:
    vllm_url = sys.argv[1]
    model_name = OpenAI(base_url=vllm_url, api_key="unused").models.list().data[0].id
    model = ChatOpenAI(
        model=model_name, base_url=vllm_url, api_key=SecretStr("unused"), max_completion_tokens=16
    )

    # The middleware is all that REMORY adds. It keeps one session for each thread.
    middleware = RemoryMiddleware(threshold=THRESHOLD)
    agent = create_agent(model, middleware=[middleware], checkpointer=InMemorySaver())
    config: RunnableConfig = {"configurable": {"thread_id": f"langchain-{uuid.uuid4()}"}}

    for week in range(1, 21):
        state = agent.invoke({"messages": [HumanMessage(question(week))]}, config)
        messages = state["messages"]
        prompt_tokens = messages[-1].usage_metadata["input_tokens"]
        print(f"week {week}: {prompt_tokens} prompt tokens for {len(messages)} messages")


if __name__ == "__main__":
    main()
