"""Masking credentials in the text that we write or send on. The archive keeps the originals.

A credential is known by its shape, or by a name or a flag beside it. Code names its variables the
same way, so a value that may be an expression, a type or a placeholder is left alone.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from remory.history.messages import Message, calls_of, text_of

Mask = Callable[[str], str]
"""Returns a text without its credentials."""

MASK = "[masked]"

_SHORTEST_ECHO = 6
_SHORTEST_RANDOM = 8
_LONGEST_NAME = 64
_LONGEST_JUDGED = 200
"""An unquoted value is judged by this many characters, which keeps the search linear."""

# The patterns up to `_TOKEN_SHAPE` are matched against lower-case text. No value ends inside an
# escape or runs past a closing quote, so JSON stays valid.
_BARE = r"""[^\s"'`\\,;|<>(){}\[\]]"""
_VALUE = (
    r'(?:"(?P<double>(?:[^"\\\n]|\\.){1,4000}+)"'
    r'|\\"(?P<escaped>(?:[^"\\\n]|\\\\\\.|\\[^"]){1,4000}+)\\"'
    r"""|'(?P<single>(?:[^'"\\\n]|\\.){1,4000}+)'"""
    r"|`(?P<ticked>[\w!#%&*+./=?@^~-]{1,200}+)`"
    rf"|(?P<bare>{_BARE}{{1,{_LONGEST_JUDGED}}}+))"
)
_REST_OF_VALUE = re.compile(f"{_BARE}*+")
_QUOTE = r"""(?:\\{0,3}["'])?"""
_ASSIGNMENT_CUES = ("pass", "pwd", "secret", "token", "key", "credential", "auth", "sig")
# The end of a name such as `DB_PASSWORD`, with its value.
_ASSIGNMENT = re.compile(
    r"(?:pass(?:word|wort|wd|phrase|code)?|pwd|secret|token|key(?:_base)?|credentials?"
    r"|auth(?:orization)?|sig(?:nature)?)"
    rf"(?P<quote>{_QUOTE})(?P<sign>\]? {{0,8}}(?::=|=>|=(?!=)|:(?!:)|>) {{0,8}}| )(?={_VALUE})"
)
_AUTHORIZATION = re.compile(
    rf"(?:authorization{_QUOTE}\]? ?[:=,] ?{_QUOTE}(?:basic|bearer|token|bot|apikey|key|negotiate)"
    r"|bearer(?= [a-z._~+/-]{0,80}\d)) (?P<bare>[\w.~+/=:-]{4,}+)"
)
_COOKIES = re.compile(
    rf"(?:cookie{_QUOTE}(?:: ?| ){_QUOTE}| -b \\?[\"'])"
    r"""(?P<bare>[\w.-]{1,80}+=[\w%+/=.:|~-]++(?:; ?[\w.-]{1,80}+=[\w%+/=.:|~-]++)*+)"""
)
_URL_PASSWORD = re.compile(r"""://[^\s/:@"'\\]{0,100}+:(?P<bare>[^\s/"'\\,]{1,300})@(?=[\w\[$])""")
_URL_TOKEN = re.compile(r"://(?P<bare>(?=[a-z_-]{0,80}\d)[\w-]{20,300}+)@")
_ARGUMENTS = r"""(?: (?:[^\n;|&]{0,300}? )?)"""
_PASSWORD_OPTIONS = {
    "curl": rf"curl{_ARGUMENTS}(?:-[a-z]{{0,4}}u ?|--(?:proxy-)?user[ =]){_QUOTE}[\w.@$-]{{0,80}}:",
    "mysql": rf"mysql(?:dump|admin|import)?{_ARGUMENTS}-p(?!\d{{2,5}}\s)",
    "mariadb": rf"mariadb(?:-dump)?{_ARGUMENTS}-p(?!\d{{2,5}}\s)",
    "sshpass": r"sshpass -p ?",
    "redis-cli": rf"redis-cli{_ARGUMENTS}-a ",
    " login ": rf" login{_ARGUMENTS}-p ",
    "mongo": rf"mongo(?:sh|dump|restore)?{_ARGUMENTS}-p (?![\d:]+\s)",
}
# Places in which no sign ties the name to its value. Only a random-looking value counts there.
_CREDENTIAL = (
    r"(?:pass(?:word|wort|wd|phrase)|secret(?:_?(?:string|value))?|(?:api|access|secret)[_ -]?key"
    r"|(?:api|access|auth|bot)[_ -]?token|key-data|kennwort|contraseña|senha|mot de passe)"
)
_LOOSE_CUES = (
    *("pass", "secret", "api", "access", "auth", "bot", "key-data", "kennwort", "contrase"),
    *("senha", "mot de", "identified by"),
)
_LOOSELY_NAMED = re.compile(
    # A name and a value in fields of their own, as Kubernetes and AWS list variables.
    rf"(?:{_CREDENTIAL}{_QUOTE},?(?:\s|\\n){{1,40}}+{_QUOTE}value{_QUOTE}: ?"
    rf"|{_CREDENTIAL}{_QUOTE},{_QUOTE}value{_QUOTE}: ?"
    # A call's arguments, a table's cells, Markdown's bold, a tab, or only a space.
    rf"""|{_CREDENTIAL}(?:\\?["'](?:, ?(?=\\?["'])|: ?)"""
    r"""|:?\*\*:? | {0,20}\| {1,20}|:?(?: |\t|\\t))"""
    rf"""|identified by |auth=\(\\?["'][\w.@-]{{1,80}}\\?["'], ?){_VALUE}"""
)
_PROSE_CUES = ("pass", "api key", "access key", "secret key", "token", "mot de", "contrase")
_IN_PROSE = re.compile(
    r"(?:pass(?:word|wort|phrase|code)|(?:api|access|secret) key|token|mot de passe|contraseña)"
    rf"(?: (?:for|of|to)(?: [\w@.-]{{1,40}}){{1,4}}?)? (?:is|ist|lautet|est|es)(?: now)?:? {_VALUE}"
)
# Each with a string that a text must hold for the search to be worth making.
_RULES = [
    ("bearer", _AUTHORIZATION),
    ("authorization", _AUTHORIZATION),
    ("cookie", _COOKIES),
    (" -b ", _COOKIES),
    ("@", _URL_PASSWORD),
    ("@", _URL_TOKEN),
    *((cue, re.compile(option + _VALUE)) for cue, option in _PASSWORD_OPTIONS.items()),
]

_TOKEN_CUES = (
    *("sk-", "sk_", "rk_", "whsec_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"),
    *("glpat-", "xox", "xapp-", "AKIA", "ASIA", "AIza", "ya29.", "hf_", "npm_", "pypi-", "gsk_"),
    *("SG.", "hvs.", "eyJ"),
)
_TOKEN_SHAPE = re.compile(
    r"(?:sk-(?=[a-z_-]{0,40}[A-Z\d])[\w-]{20,}+"  # OpenAI and Anthropic
    r"|[sr]k_(?:live|test)_\w{10,}+|whsec_\w{20,}+"  # Stripe
    r"|gh[pousr]_[A-Za-z\d]{20,}+|github_pat_\w{20,}+|glpat-[\w-]{20,}+"
    r"|xox[abeprs]-[\w-]{10,}+|xapp-\d-[\w-]{10,}+"  # Slack
    r"|A[KS]IA[A-Z\d]{16}\b|AIza[\w-]{30,}+|ya29\.[\w-]{20,}+"  # AWS and Google
    r"|hf_[A-Za-z\d]{30,}+|npm_[A-Za-z\d]{30,}+|pypi-AgE[\w-]{30,}+|gsk_[A-Za-z\d]{30,}+"
    r"|SG\.[\w-]{20,30}+\.[\w-]{20,}+|hvs\.[\w-]{20,}+"  # SendGrid and Vault
    r"|eyJ[\w-]{8,1000}+\.eyJ[\w-]{4,}+\.[\w-]*+)",  # A JSON Web Token
    re.ASCII,
)
_WEBHOOK = re.compile(
    r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<bare>[\w/-]{20,}+)"
)
# The body, which may be cut off, and may have its line breaks escaped or its lines numbered.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\{1,4}[nr])*+"
    r"(?P<bare>(?:[\w+/=\s:,→]|\\{1,4}[nrt/]|-(?!-)){16,}+)"
)
_IN_OTHER_SCRIPTS = re.compile(
    "(?:密码|密碼|口令|密钥|パスワード|비밀번호|[\u041f\u043f]\u0430\u0440\u043e\u043b\u044c)"
    " ?[是为は:\uff1a]{1,2} ?(?P<bare>[A-Za-z0-9!#%&*+.@^_-]{4,})"
)

# Names, as lower-case words that `_` joins. A sure name holds nothing but credentials.
_SURE_NAME = re.compile(
    r"(?:pass(?:word|wort|wd|phrase|code)|secret|(?:db|smtp|mail|admin|root|mysql|redis|ssh)_?"
    r"(?:pass|pwd)|(?:api|access|secret|private|signing|encryption|licen[cs]e|master|account"
    r"|subscription|auth)_?key(?:_base)?|(?:api|access|auth|refresh|bearer|bot|private)_?token)$"
)
_HARMLESS_NAME = re.compile(
    r"(?:page|next|continuation|pagination|cursor|sync|resume|idempotency|eos|bos|pad|unk|stop"
    r"|start|end|primary|foreign|partition|sort|cache|object|public|publishable|issue|project|s3"
    r"|row|routing|payment|card)_?(?:token|key)$|^(?:old)?pwd$|bypass$"
)
_NAME_REVERSED = re.compile(r"(?:[\w-](?!\\))*", re.ASCII)
_WORD = re.compile(r"[A-Z]?[a-z\d]+|[A-Z\d]+(?![a-z])")

_PLACEHOLDER = re.compile(
    r"[$%{<\[\s,;:)\]}].*|[+.].*[+.]|[\W_]*|x+|.*(?:\.\.\.|\*\*\*|\$\{|\{\w*\}|%s).*"
    r"|(?:~|\.{0,2})/[a-z._-]+(?:/[\w.-]+)*/?"  # A file that holds the credential
    r"|none|null|nil|true|false|undefined|yes|no|on|off|str|string|bytes|int|bool|boolean|any"
    r"|text|required|optional|redacted|hidden|masked|empty|unset|your[_ -].*"
    r"|(?:(?:test|my|new|old|dummy|fake)[_ -]?)?(?:pass(?:word|wd)?|secret|token|key|test)",
    re.IGNORECASE | re.DOTALL,
)
_NAMES_A_CREDENTIAL = re.compile(r"pass|pwd|secret|token|key|cred", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"[!*&@:-]*[A-Za-z_]\w{0,30}(?:(?:\??\.|->|::)[A-Za-z_]\w{0,30})+[!:]?")
_IDENTIFIER = re.compile(r"[!*&@:-]*[A-Za-z_]+\d?[!:.?]?")
_PLAIN_WORD = re.compile(r"[A-Za-z_. -]+")
_STATEMENT_END = re.compile(r"""[ ]*(?:\Z|[\r\n#"]|\\[nr"])""")
_LINE_START = re.compile(r"""(?:\A|[\n\t→]|\\n)[ "'+-]*\Z""")
# An address, a file, another setting, a time, or a name such as PBKDF2PasswordHasher.
_NAMES_SOMETHING_ELSE = re.compile(
    r"://|\.[a-z]{1,4}$|^-|=[^=]|:|(?i:password|secret|token)|^(?>.*?[A-Z][a-z]{3}){2}"
)
_DIGIT = re.compile(r"\d")
_LETTER = re.compile("[A-Za-z]")
_ECHO_PART = re.compile(r"\\[nrt]|[A-Za-z0-9]+")


class _Secret(NamedTuple):
    start: int
    end: int
    quote: str = ""
    """What must stand around the mask, where it replaces a number in JSON."""


def mask_secrets(text: str) -> str:
    """Replace each credential in the text with `[masked]`. Masking twice changes nothing more."""
    return _masked(text, _secrets_in(text))


def secret_masker(history: Sequence[Message]) -> Mask:
    """Return a `mask_secrets` that also knows the history's credentials where they stand alone."""
    known = _KnownSecrets(history)
    return lambda text: _masked(text, [*_secrets_in(text), *known.echoes_in(text)])


class _KnownSecrets:
    """A history's credentials, indexed so that a search costs the same however many there are."""

    def __init__(self, history: Sequence[Message]) -> None:
        self._values: set[str] = set()
        self._shapes: dict[str, set[tuple[int, int]]] = defaultdict(set)
        """By a value's longest part: where that part starts, and the value's length. Thousands of
        values may share a part, but then most of them share a shape too."""
        for message in history:
            for text in (text_of(message), *(call.arguments for call in calls_of(message))):
                for secret in _secrets_in(text):
                    self._learn(text[secret.start : secret.end])

    def _learn(self, value: str) -> None:
        cookies = [pair.partition("=")[2] for pair in value.split(";")]
        for each in (value, value.replace('\\"', '"'), *filter(_looks_random, cookies)):
            parts = _ECHO_PART.findall(each)
            if parts and _is_distinctive(each):
                longest = max(parts, key=len)
                self._values.add(each)
                self._shapes[longest].add((each.index(longest), len(each)))

    def echoes_in(self, text: str) -> Iterator[_Secret]:
        known = self._shapes
        if not known or known.keys().isdisjoint(_ECHO_PART.findall(text)):
            return
        for part in _ECHO_PART.finditer(text):
            for offset, length in known.get(part[0], ()):
                start = part.start() - offset
                value = text[start : start + length]
                is_json_number = value.isdigit() and text.endswith('": ', 0, start)
                if start >= 0 and len(value) == length and value in self._values:
                    quote = _quote_before(text, start) if is_json_number else ""
                    yield _Secret(start, start + len(value), quote)


def _quote_before(text: str, start: int) -> str:
    return '\\"' if text.endswith('\\": ', 0, start) else '"'


def _is_distinctive(value: str) -> bool:
    """Rule out a password such as `postgres`, which elsewhere is an ordinary word."""
    if not _PLAIN_WORD.fullmatch(value):
        return len(value) >= _SHORTEST_ECHO
    return len(_WORD.findall(value)) > 2 or len(value) >= 2 * _SHORTEST_RANDOM


def _masked(text: str, secrets: Iterable[_Secret]) -> str:
    pieces = []
    at = 0
    for secret in sorted(secrets):
        if secret.start >= at:
            pieces += [text[at : secret.start], secret.quote, MASK, secret.quote]
        at = max(at, secret.end)
    return "".join([*pieces, text[at:]])


def _secrets_in(text: str) -> Iterator[_Secret]:
    # Unlike `str.lower`, this keeps every character's position.
    lowered = text.encode("latin-1", "replace").lower().decode("latin-1")
    for rule in {rule for cue, rule in _RULES if cue in lowered}:
        for match in rule.finditer(lowered):
            secret = _value_of(match)
            if not _PLACEHOLDER.fullmatch(text, secret.start, secret.end):
                yield _to_its_end(text, secret)
    masked_to = 0
    for match in _matches(_ASSIGNMENT, _ASSIGNMENT_CUES, lowered):
        if match.start() >= masked_to:
            for secret in _assigned_secret(text, match):
                whole = _to_its_end(text, secret)
                masked_to = whole.end
                yield whole
    for match in _matches(_IN_PROSE, _PROSE_CUES, lowered):
        yield from _spoken_secret(text, match)
    for match in _matches(_LOOSELY_NAMED, _LOOSE_CUES, lowered):
        yield from _loosely_named_secret(text, match)
    yield from _shaped_secrets(text)


def _matches(rule: re.Pattern[str], cues: Sequence[str], text: str) -> Iterator[re.Match[str]]:
    """Try a rule only where one of its cues begins, which is several times faster than a search."""
    starts = []
    for cue in cues:
        start = text.find(cue)
        while start >= 0:
            starts.append(start)
            start = text.find(cue, start + 1)
    end = 0
    for start in sorted(starts):
        match = rule.match(text, start) if start >= end else None
        if match:
            end = match.end()
            yield match


def _to_its_end(text: str, secret: _Secret) -> _Secret:
    """Take in the rest of a value that was too long to be judged whole."""
    is_cut = secret.end - secret.start == _LONGEST_JUDGED
    rest = _REST_OF_VALUE.match(text, secret.end) if is_cut else None
    return secret._replace(end=rest.end()) if rest else secret


def _shaped_secrets(text: str) -> Iterator[_Secret]:
    for match in _matches(_TOKEN_SHAPE, _TOKEN_CUES, text):
        before = text[max(0, match.start() - 2) : match.start()]
        if not before[-1:].isalnum() or before.startswith("\\"):
            yield _Secret(*match.span())
    for cue, rule in (("PRIVATE KEY", _PRIVATE_KEY), ("hooks", _WEBHOOK)):
        if cue in text:
            yield from map(_value_of, rule.finditer(text))
    if not text.isascii():
        yield from map(_value_of, _IN_OTHER_SCRIPTS.finditer(text))


def _value_of(match: re.Match[str]) -> _Secret:
    """Return the place of the value, which is the last group that a rule matches."""
    return _Secret(*match.span(match.lastgroup or 0))


def _spoken_secret(text: str, match: re.Match[str]) -> Iterator[_Secret]:
    """Yield the value in "the password is X", unless it is a word as in "is too short"."""
    start, end, _ = _value_of(match)
    value = text[start:end]
    if match["bare"]:
        value = value.rstrip(".:?")
    if "token" in match[0][:5] or not value.isascii():
        is_secret = _looks_random(value)
    else:
        is_secret = not match["bare"] or not _PLAIN_WORD.fullmatch(value.rstrip("!"))
    if is_secret and len(value) > 3 and not _PLACEHOLDER.fullmatch(value):
        yield _to_its_end(text, _Secret(start, start + len(value)))


def _loosely_named_secret(text: str, match: re.Match[str]) -> Iterator[_Secret]:
    start, end, _ = _value_of(match)
    value = text[start:end].rstrip(".:?") if match["bare"] else text[start:end]
    is_code = match["bare"] and _is_expression(text, start, end)
    if is_code or _PLACEHOLDER.fullmatch(value) or _NAMES_SOMETHING_ELSE.search(value):
        return
    # In `"password", "field_2a"` the second string is as likely the next item of a list.
    if _looks_random(value) and not value.islower() and not value.isupper():
        yield _to_its_end(text, _Secret(start, start + len(value)))


def _assigned_secret(text: str, match: re.Match[str]) -> Iterator[_Secret]:
    """Yield the value of a variable, field, header, parameter or flag that is a credential."""
    name_end = match.start("quote")
    name = _name_ending_at(text, name_end)
    before = text[max(0, name_end - len(name) - _LONGEST_NAME) : name_end - len(name)]
    sign = match["sign"]
    is_flag = name.startswith("--")
    if name == "PASS" and ":" in sign:  # A test's verdict
        return
    if (sign == " " and not is_flag) or (sign.strip() == ">" and not before.endswith("<")):
        return

    start, end, _ = _value_of(match)
    is_parameter = before.endswith(("?", "&")) and sign == "="
    value = text[start:end]
    if match["bare"] and (is_parameter or value.endswith("&")):
        value = value.partition("&")[0]
    words = "_".join(_WORD.findall(name)).lower()
    if _HARMLESS_NAME.search(words) or _PLACEHOLDER.fullmatch(value) or "://" in value:
        return

    end = start + len(value)
    is_setting = is_flag or is_parameter or (name.isupper() and sign == "=")
    is_upper_token = name.isupper() and words.endswith(("_token", "_pass", "_pwd"))
    if not _SURE_NAME.search(words) and not is_upper_token:
        # Any record may have a `key` or a `signature`.
        is_vague = words.endswith(("key", "sig", "signature"))
        may_hold_one = not is_vague or is_parameter or (name.isupper() and name != "KEY")
        is_secret = may_hold_one and _looks_random(value) and not _is_expression(text, start, end)
    elif not match["bare"]:
        is_secret = not _is_label(value)
    elif _is_expression(text, start, end) or value.startswith("-"):
        is_secret = False
    elif is_setting:
        is_secret = not (value.isupper() and _is_label(value))
    else:
        is_secret = _is_literal(value, sign, before, text[end : end + _LONGEST_NAME])
    if is_secret:
        is_json_number = match["bare"] and match["quote"].endswith('"')
        yield _Secret(start, end, match["quote"] if is_json_number else "")


def _name_ending_at(text: str, end: int) -> str:
    """Read a name backwards, and stop before the letter of an escape such as `\\n`."""
    backwards = text[max(0, end - _LONGEST_NAME) : end][::-1]
    found = _NAME_REVERSED.match(backwards)
    return found[0][::-1] if found else ""


def _is_expression(text: str, start: int, end: int) -> bool:
    """Tell whether a value is a call, an item, an attribute or a string's prefix."""
    is_prefix = end - start <= 2 and text.startswith(("'", '"', '\\"'), end)
    if is_prefix or text.startswith(("(", "[", "{"), end):
        return True
    return bool(_ATTRIBUTE.fullmatch(text, start, end))


def _is_label(value: str) -> bool:
    """Recognise a text about a credential, such as "Enter your password" or `OPENAI_API_KEY`."""
    if not _PLAIN_WORD.fullmatch(value.rstrip(":!?")):
        return False
    is_sentence = " " in value and value[0].isupper()
    is_variable = value.isupper() and "_" in value
    return is_sentence or is_variable or (" " in value and bool(_NAMES_A_CREDENTIAL.search(value)))


def _is_literal(value: str, sign: str, before: str, after: str) -> bool:
    """Tell an unquoted value in YAML or a connection string from a variable or a type in code."""
    if len(value) < 4 or not value.isascii():
        return False
    if not _IDENTIFIER.fullmatch(value):
        return True
    if _NAMES_A_CREDENTIAL.search(value) or "_" in value:
        return False
    if value[-1].isdigit():
        return True
    if sign == "=":
        return not after.startswith((",", ")"))
    stands_alone = _LINE_START.search(before) and _STATEMENT_END.match(after)
    return sign == ": " and value.islower() and bool(stands_alone)


def _looks_random(value: str) -> bool:
    if len(value) < _SHORTEST_RANDOM or " " in value or not value.isascii():
        return False
    return bool(_DIGIT.search(value[:-1]) and _LETTER.search(value))
