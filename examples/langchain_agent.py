"""A LangChain agent whose history is compacted as it goes, and who can search what was folded.

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --port 8000 --enable-prompt-embeds \
        --enable-auto-tool-choice --tool-call-parser hermes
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

os.environ |= {"LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false", "LANGCHAIN_TRACING_V2": "false"}

name = OpenAI(base_url=sys.argv[1], api_key="unused").models.list().data[0].id
model = ChatOpenAI(model=name, base_url=sys.argv[1], api_key=SecretStr("unused"), max_completion_tokens=16)
agent = create_agent(model, middleware=[RemoryMiddleware(threshold=1400)], checkpointer=InMemorySaver())
config: RunnableConfig = {"configurable": {"thread_id": f"langchain-{uuid.uuid4()}"}}

for week in range(1, 21):
    orders = "".join(f"Order {week}{index} has shipped.\n" for index in range(8))
    messages = agent.invoke({"messages": [HumanMessage(f"{orders}Is any late?")]}, config)["messages"]
    print(f"week {week}: {messages[-1].usage_metadata['input_tokens']} prompt tokens for {len(messages)} messages")
