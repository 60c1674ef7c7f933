import gzip
import json
from collections import Counter

import pytest
from transformers import AutoTokenizer

from remory.context.render import Renderer
from remory.engine.checkpoint_names import starter_revision
from remory.errors import BudgetError
from remory.history.checks import check_messages
from remory.settings import DEFAULT_ACTOR
from tests.support.contexts import check_context, plan
from tests.support.paths import shared_file


@pytest.mark.parametrize(
    ("tokens", "runs_per_file"),
    [(4000, 1), pytest.param(4000, None, marks=pytest.mark.slow), pytest.param(8000, None, marks=pytest.mark.slow)],
)
def test_real_runs_give_a_valid_context_or_the_fixed_part_error(tokens, runs_per_file):
    files = sorted(shared_file("corpus").glob("*.jsonl.gz"))
    actor = Renderer(AutoTokenizer.from_pretrained(DEFAULT_ACTOR, revision=starter_revision()))
    outcomes = Counter()
    for file in files:
        for line in gzip.decompress(file.read_bytes()).splitlines()[:runs_per_file]:
            messages = check_messages(json.loads(line)["messages"])
            try:
                budget, fold = plan(messages, tokens, summary=None, actor=actor)
            except BudgetError as error:
                if "never cut" not in str(error):
                    raise
                outcomes[f"fixed part too large in {file.name}"] += 1
                continue
            if fold:
                context = check_context(messages, budget, fold)
                assert actor.tokenizer.apply_chat_template(context, tokenize=False)
            outcomes["compacted" if fold else "unchanged"] += 1

    print(f"\nAt {tokens} tokens: {dict(outcomes)}")
    assert outcomes["compacted"] >= len(files) // 2
