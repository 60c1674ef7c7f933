import json
import random
import struct

import pytest

from remory.errors import InvalidInputError
from remory.transcripts.files import read_text, read_transcript
from tests.support.histories import user

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
POLISH = "Wystąpił błąd podczas łączenia z bazą danych. Sprawdź hasło i spróbuj później."
SENTENCES = [
    ("cp1250", "Windows-1250", POLISH),
    ("cp1250", "Windows-1250", "Příliš žluťoučký kůň úpěl ďábelské ódy"),
    ("cp1252", "Windows-1252", "Le déploiement a échoué à cause d'une erreur de paramètre."),
    ("cp1251", "Windows-1251", "При подключении к базе данных произошла ошибка."),
    ("shift_jis", "CP932", "データベースへの接続中にエラーが発生しました。"),
    ("gbk", "GB18030", "连接数据库时发生错误。请检查密码。"),
    ("euc_kr", "CP949", "데이터베이스에 연결하는 중 오류가 발생했습니다."),
    ("big5", "Big5", "連接資料庫時發生錯誤。請檢查密碼。然後再試一次。我們明天會把這個問題修好。"),
]
NOISE = ["─│┌┐█░▒▓", "😀🚀✅❌", "明細書龘靐", "→≤±§¶†", "éàüñÉÀ", "\x1b[31m\x07\b", "ошибка", "⠋⠙⠹\ue000"]


def as_log(*texts):
    return "\n".join(json.dumps(user(text), ensure_ascii=False) for text in texts)


@pytest.fixture
def save(tmp_path):
    def save(data):
        (tmp_path / "file").write_bytes(data)
        return tmp_path / "file"

    return save


@pytest.mark.parametrize(("encoding", "name", "text"), SENTENCES)
def test_a_common_code_page_is_read_and_named_in_a_note(save, encoding, name, text):
    transcript = read_transcript(save(as_log("Fix this.", text).encode(encoding)))

    assert transcript.messages == [user("Fix this."), user(text)]
    assert f"was read as {name}" in transcript.notes[0]
    assert read_text(save(text.encode(encoding))) == text


@pytest.mark.parametrize("num_others", [0, 10, 2000])
@pytest.mark.parametrize("text", ["café", "São Paulo", "Blåbær på øya", "Größe", "£5"])
def test_windows_1252_with_few_accents_is_not_taken_for_another_code_page(save, text, num_others):
    log = as_log(*["Run the tests again."] * num_others, text)

    assert read_transcript(save(log.encode("cp1252"))).messages[-1] == user(text)


def test_a_short_polish_log_is_not_read_as_western_text(save):
    assert read_transcript(save(as_log("błąd").encode("cp1250"))).messages == [user("błąd")]


@pytest.mark.parametrize(("encoding", "text"), [("cp1250", "błąd"), ("cp1252", "è così"), ("gbk", "错误")])
def test_where_too_few_characters_tell_the_code_page_the_user_hears_that_it_is_a_guess(save, encoding, text):
    log = as_log(*["Run the tests again."] * 10, text)

    assert "which is a guess" in read_transcript(save(log.encode(encoding))).notes[0]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("text", ["", "Done.", "Fixed the bug.\n", "Réglé: 错误 ✅"])
def test_a_short_summary_is_read_in_any_form_of_unicode(save, text, encoding):
    assert read_text(save(text.encode(encoding))) == text


def test_valid_utf_8_is_never_read_as_anything_else(save):
    rng = random.Random(0)
    for _ in range(100):
        characters = "".join(rng.sample(NOISE, k=2))
        text = "".join(rng.choices(characters, k=rng.randint(1, 40)))
        transcript = read_transcript(save(as_log(text).encode()))

        assert (transcript.messages, transcript.notes) == ([user(text)], [])
        assert read_text(save(text.encode())) == text


def test_a_charset_that_the_text_declares_is_ignored(save):
    text = "# coding: cp1252\nprint('é')"

    assert read_text(save(text.encode())) == text


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_log_that_stops_inside_a_character_keeps_its_encoding(save, encoding):
    log = as_log(POLISH, "上 😊 👽 {明} é")
    whole = log.encode(encoding)
    first_cut = len(log[: log.index("上")].encode(encoding))

    for size in range(first_cut, len(whole)):
        transcript = read_transcript(save(whole[:size]))
        assert transcript.messages == [user(POLISH)]
        assert transcript.notes == ["Line 2, the last, is cut off and was left out."]


@pytest.mark.parametrize("read", [read_text, read_transcript])
@pytest.mark.parametrize(
    "data",
    [
        random.Random(0).randbytes(5000),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + random.Random(1).randbytes(300),
        struct.pack("200f", *range(200)),
    ],
    ids=["random", "png", "floats"],
)
def test_a_binary_file_is_refused(save, read, data):
    with pytest.raises(InvalidInputError, match="it is binary"):
        read(save(data))
