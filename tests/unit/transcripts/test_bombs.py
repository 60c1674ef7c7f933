import gzip

import pytest
from typer.testing import CliRunner

from remory.cli.main import app
from remory.errors import InvalidInputError
from remory.transcripts.files import read_transcript
from remory.transcripts.json_text import parse_values
from tests.support.caps import memory_cap
from tests.support.paths import SAMPLE


def test_a_gzip_bomb_is_refused_as_a_summary(tmp_path):
    bomb = tmp_path / "summary.gz"
    bomb.write_bytes(gzip.compress(b"a" * 10_000_000) * 30)

    with memory_cap(80):
        done = CliRunner().invoke(app, ["compact", str(SAMPLE), "--session", "s", "--summary-file", str(bomb)])

    assert done.exit_code == 2
    assert "summary.gz: unpacked, it takes at least" in done.stderr
    assert "the limit is 32,000,000" in done.stderr


def test_a_log_of_empty_lists_is_refused_unparsed(tmp_path):
    log = tmp_path / "log.json"
    log.write_bytes(b"[" + b"[]," * 4_000_000 + b"[]]")

    with memory_cap(80), pytest.raises(InvalidInputError, match=r"log\.json: it holds too many JSON values"):
        read_transcript(log)


@pytest.mark.parametrize("text", ["1\n" * 200, "[]\n" * 200, '// One " hides the rest.\n[' + "1," * 200 + "]"])
def test_values_count_however_they_are_laid_out(text):
    assert parse_values(text, 300).values

    with pytest.raises(InvalidInputError, match=r"^it holds too many JSON values; the limit is 100"):
        parse_values(text, 100)
