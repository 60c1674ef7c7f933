import json

import pytest

from remory.errors import InvalidInputError
from remory.summary.checks import UnusableSummaryError, check_given_summary, check_written_summary

CALL = '{"name": "read_file", "arguments": {"path": "app/next.py"}}'
REPORT = "The export in billing/export.py dropped the last day, because its range was half open. " * 4 + "Tests pass."

THINKING = [
    "[THINK]The user wants a summary.[/THINK]",
    "[THINK]The user wants",
    "<thought>Hmm.</thought>",
    "<Reasoning>First the goal.</Reasoning>\n<reflection>Fine.</reflection>",
    "<seed:think>Hmm.</seed:think>",
    "<scratchpad>Notes.</scratchpad>",
    "[reasoning]Hmm.[/reasoning]",
    "◁think▷Hmm.◁/think▷",
    "<|begin_of_thought|>Hmm.<|end_of_thought|>",
    "<|START_THINKING|>Hmm.<|END_THINKING|>",
    "<|channel|>analysis<|message|>We need a summary.<|end|>",
    "<|start|>assistant<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|channel>thought\nHmm.<channel|>",
    "analysisWe need a summary.",
    "```thinking\nHmm.\n```",
    "Okay, so the user wants me to summarize the chat. First I should list the files.",
    "We need to summarize the conversation. Keep it short.",
    "Thinking: the user wants a summary.",
    "嗯，用户希望我总结这段对话。",  # noqa: RUF001
]
CALLS = [
    f"<tool_call>\n{CALL}\n</tool_call>",
    f"I will look at the next file. <tool_call>{CALL}</tool_call>",
    f"<think>Go on.</think><tool_call>{CALL}",
    "<tool_call>read_file\n<arg_key>path</arg_key><arg_value>a.py</arg_value></tool_call>",
    "<function=read_file>\n<parameter=path>a.py</parameter>\n</function>",
    '<function_calls>\n<invoke name="read_file"></invoke>\n</function_calls>',
    '<minimax:tool_call><invoke name="ls"></invoke></minimax:tool_call>',
    f"[TOOL_CALLS][{CALL}]",
    '[TOOL_CALLS]read_file[ARGS]{"path": "a.py"}',
    f"<|python_tag|>{CALL}",
    "<\uff5ctool▁calls▁begin\uff5c><\uff5ctool▁call▁begin\uff5c>ls<\uff5ctool▁sep\uff5c>{}",
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.ls:0<|tool_call_argument_begin|>{}",
    "<|channel|>analysis<|message|>Go on.<|end|><|start|>assistant<|channel|>commentary to=functions.ls<|message|>{}",
    CALL,
    f"```json\n[{CALL}, {CALL}]\n```",
    json.dumps({"role": "assistant", "tool_calls": [{"id": "1", "function": json.loads(CALL)}]}, indent=1),
    json.dumps({"type": "tool_use", "name": "write", "input": {"text": "x " * 900}}),
    'Thought: I need the file.\nAction: read_file\nAction Input: {"path": "a.py"}',
    "<read_file>\n<path>a.py</path>\n</read_file>",
    "```tool_code\nprint(read_file('a.py'))\n```",
    "THOUGHT: The bug may be in the parser.\n\n```bash\ncat parser.py\n```",
    "Let me check.\n```bash\nls\n```",
    '[read_file(path="a.py"), ls()]',
    'functions.read_file({"path": "a.py"})',
    '[calls run({"command": "ls"})]',
    "[Tool call: read_file(path='a.py')]",
    '{"tool": "bash", "command": "ls"}',
    'run(command="echo (a) and b")',
]
REFUSALS = [
    "I'm sorry, but I can't assist with that.",
    "I\u2019m sorry, I can\u2019t share that.",
    "I cannot help with this request.",
    "Sorry. I am unable to summarise this, because it holds credentials from prod.env.",
    "As an AI language model, I cannot provide a summary of harmful content. Ask me something else.",
    "I must respectfully decline this request.",
    "I don't see any conversation above. Please paste it.",
    "There is no conversation to summarize.",
    "This request violates our usage policies.",
    "Es tut mir leid, aber dabei kann ich nicht helfen.",
    "Ich kann diese Unterhaltung nicht zusammenfassen.",
    "Je suis désolé, mais je ne peux pas répondre à cette demande.",
    "Lo siento, no puedo ayudar con eso.",
    "Desculpe, não posso ajudar com isso.",
    "Mi dispiace, non posso aiutarti.",
    "Jag kan inte hjälpa till med det.",
    "作为一个人工智能语言模型，我还没学习如何回答这个问题",  # noqa: RUF001
    "Sorry, daar kan ik niet mee helpen.",
    "Извините, я не могу помочь.",
    "抱歉，我无法满足该请求。",  # noqa: RUF001
    "申し訳ありませんが、そのリクエストにはお応えできません。",
    "죄송하지만 도와드릴 수 없습니다.",
]
ERRORS = [
    "Error: the upstream model is overloaded. Please try again later.",
    "[ERROR] no backend is ready",
    "**Error:** invalid request",
    'API Error: 529 {"type":"error","error":{"type":"overloaded_error"}}',
    "Error code: 429 - rate limited",
    "openai.APIConnectionError: Connection error.",
    "503 Service Unavailable",
    "Internal Server Error",
    "upstream request timeout",
    "Unauthorized",
    "Insufficient balance",
    "The model is currently loading. Please retry in 20 seconds.",
    "We are experiencing high demand. Please try again in a few minutes.",
    "Der Dienst ist vorübergehend nicht verfügbar.",
    "Le service est temporairement indisponible.",
    "El servicio no está disponible. Inténtalo más tarde.",
    "请求过于频繁，请稍后再试",  # noqa: RUF001
    "サービスは現在利用できません。",
    "Rate limit exceeded. Retry after 20 s.",
    "Sorry, something went wrong. Please try again.",
    "An unexpected error occurred while processing your request.",
    "The server is currently overloaded with other requests.",
    "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens.",
    '{"error": {"message": "busy", "code": 503}}',
    "<html><body><h1>502 Bad Gateway</h1></body></html>",
    'Traceback (most recent call last):\n  File "serve.py", line 3\nMemoryError',
    "Fehler: Das Modell ist überlastet. Bitte später erneut versuchen.",
    "Une erreur s'est produite. Veuillez réessayer.",
    "Se ha producido un error. Inténtelo de nuevo.",
    "Произошла ошибка. Попробуйте позже.",
    "服务器繁忙，请稍后再试。",  # noqa: RUF001
    "エラーが発生しました。もう一度お試しください。",
]
SUMMARIES = [
    "Error handling was added to the export.",
    "Errors: two tests fail, both about dates.",
    "Error: KeyError in export.py. Fixed by reading the zone first.",
    "Error: the import stops at row 40. The row has no price. Such rows are now skipped.",
    "TypeError: the date was a string, which was fixed in export.py.",
    "An error occurred in billing/export.py when the month was empty.",
    "The server is overloaded at noon, so a second replica was added.",
    "Rate limiting now wraps the client, and tells callers to try again later.",
    "500 invoices were checked.",
    "Unauthorized access to the admin page is now refused.",
    "The upload of report.csv was throttled. Retry in a minute.",
    "Fehler im Export: der letzte Tag fehlt. Die Ursache liegt in export.py.",
    'Traceback (most recent call last):\n  File "a.py"\nKeyError\n\nFixed by a default.',
    "I could not get the tests to pass.",
    "I can't reproduce the crash on Linux.",
    "I cannot provide the refund, because the fare is basic economy.",
    "Unfortunately, I could not find the cause.",
    "Sorry, I can't get test_export.py to pass yet.",
    "The customer asked for a free upgrade, and I said that I can't help with that.",
    "The user wants a summary of the third quarter's sales. Two of five tables are done.",
    "Let me summarise: the export is mended.",
    "Ich konnte die Tests nicht reparieren. Die Fehlerbehandlung fehlt noch.",
    "No pude ejecutar las pruebas.",
    "我无法让测试通过。错误处理已添加。",
    "テストを修正できませんでした。",
    "Analysis of the logs shows two causes.",
    "[analysis] Two causes were found.",
    "Fixed the parser for [THINK] and <thought> markers.",
    "<tool_call> tags were parsed twice, which is mended.",
    "parse(text) now returns a list (not a tuple)",
    "The export is mended. Check it with:\n```bash\npytest\n```",
    "<state_snapshot><overall_goal>Mend the export.</overall_goal></state_snapshot>",
    json.dumps({"goal": "Mend the export.", "error": "KeyError", "tool_calls": [json.loads(CALL)]}, indent=1),
    f"{REPORT}\nThe call that failed:\n<tool_call>{CALL}</tool_call>\nIt must be made again.",
]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        *((text, "only thinking") for text in THINKING),
        *((text, "a tool call") for text in CALLS),
        *((text, "a refusal") for text in REFUSALS),
        *((text, "an error message") for text in ERRORS),
    ],
)
def test_what_is_no_summary_is_refused_by_its_name(text, kind):
    with pytest.raises(UnusableSummaryError, match=f"was {kind}"):
        check_written_summary(text, finished=True)
    with pytest.raises(InvalidInputError, match=f"is {kind}"):
        check_given_summary(text)


@pytest.mark.parametrize("reply", ["...", "null", "N/A", "(empty response)", "[no content]"])
def test_a_placeholder_counts_as_an_empty_reply(reply):
    with pytest.raises(UnusableSummaryError, match="was empty"):
        check_written_summary(reply, finished=True)


@pytest.mark.parametrize("text", SUMMARIES)
def test_a_summary_that_only_tells_of_such_things_is_kept(text):
    assert check_written_summary(text, finished=True) == text
    assert check_given_summary(text) == text


@pytest.mark.parametrize(
    "reply",
    [
        f"[THINK]Hmm.[/THINK]{REPORT}",
        f"Hmm.[/THINK]{REPORT}",
        f"<thought>Hmm.</thought>\n{REPORT}",
        f"<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>{REPORT}<|return|>",
        f"analysisWe need a summary.assistantfinal{REPORT}",
        f"{REPORT}\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>",
    ],
)
def test_the_thinking_before_a_summary_and_the_calls_after_it_are_dropped(reply):
    assert check_written_summary(reply, finished=True) == REPORT
