"""A small tokenizer, with chat templates as strict as real ones."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.paths import SAMPLE

VOCABULARY = 1024

# Like SmolLM2's: no tools, and content must be a string.
PLAIN = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Like Qwen's: tools, arguments as a mapping, one system message, and a user turn.
TOOLS = (
    "{% if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('no user turn') }}{% endif %}"
    "{% if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system must be first') }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\\n' + m.content }}"
    "{% for call in m.tool_calls or [] %}<call {{ call.function.name }}>"
    "{% for key, value in call.function.arguments | items %}{{ key }}={{ value }};{% endfor %}</call>{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TEMPLATES = {
    "plain": PLAIN,
    "tools": TOOLS,
    # Like Gemma's: no system role, and user and assistant in strict turns.
    "alternating": (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
    ),
    # Like Phi's: an end token closes whatever has no reply to come.
    "closing": PLAIN + "{% if not add_generation_prompt %}<|endoftext|>{% endif %}",
    "none": None,
}


@cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([SAMPLE.read_text()], trainer)
    return backend.to_str()


def tiny_tokenizer(template="tools"):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_backend()), eos_token="<|im_end|>", chat_template=TEMPLATES[template]
    )
