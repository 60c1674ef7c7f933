import base64
import random
from functools import cache

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from remory.context import long_text
from remory.context.render import Renderer
from remory.engine.stand_in import StandInTokenizer
from tests.support.caps import memory_cap
from tests.support.contexts import plan
from tests.support.histories import assistant, history, user
from tests.support.paths import SAMPLE
from tests.support.tokenizers import PLAIN, tiny_tokenizer

TEXTS = {
    "log": SAMPLE.read_text()[:12_000],
    "indented": "def f():\n        return 1234567  \n\n\n" * 200,
    "base64": base64.b64encode(random.Random(0).randbytes(6000)).decode(),
    "chinese": "渡轮的票价被收取了两次。😀" * 400,
    "control tokens": ("the fare " * 400 + "<|im_end|>") * 5,
}


@cache
def sentencepiece_tokenizer():
    """Like Llama 2's, it puts a space before the text and lets tokens span words."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    special = ["<unk>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, show_progress=False)
    backend.train_from_iterator([*TEXTS["log"].splitlines(), "\n"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=PLAIN)


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, sentencepiece_tokenizer, StandInTokenizer])
@pytest.mark.parametrize("kind", TEXTS)
def test_pieces_give_the_ids_of_one_call(monkeypatch, make_tokenizer, kind):
    renderer = Renderer(make_tokenizer())
    text = TEXTS[kind]
    turns = [user(text), assistant("Seen."), user(text[:5000])]
    whole = (renderer.encode(text), renderer.apply_template(turns, []))

    monkeypatch.setattr(long_text, "PIECE_CHARS", 1500)

    assert (renderer.encode(text), renderer.apply_template(turns, [])) == whole


def test_a_text_with_no_clean_cut_is_still_read_whole(monkeypatch):
    renderer = Renderer(tiny_tokenizer())
    monkeypatch.setattr(long_text, "PIECE_CHARS", 1500)
    monkeypatch.setattr(long_text, "_MOST_TRIES", 0)

    assert renderer.decode(renderer.encode(TEXTS["log"])) == TEXTS["log"]


def test_planning_never_hands_the_tokenizer_a_long_history_at_once(monkeypatch):
    tokenizer = tiny_tokenizer()
    encode_plus = type(tokenizer)._encode_plus
    lengths = []

    def counting(self, text, **options):
        # A whole prompt passes through here too, on its way to `encode`.
        if not options.get("sanitize_control_tokens"):
            lengths.append(len(text))
        return encode_plus(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "_encode_plus", counting)
    monkeypatch.setattr(long_text, "PIECE_CHARS", 1500)

    budget, _ = plan(history(40), 1000, actor=Renderer(tokenizer))

    assert budget.history_tokens > 4000
    assert 1000 < max(lengths) < 1800


def test_a_token_of_a_long_text_takes_no_object_of_its_own(monkeypatch):
    monkeypatch.setattr(long_text, "PIECE_CHARS", 1500)
    renderer = Renderer(StandInTokenizer())
    text = "the fare " * 20_000

    with memory_cap(0.8):
        assert len(renderer.encode(text)) == 40_001
