"""What a result's words say, where no exit code or flag does.

No list covers every wording. So an error that is missed here is still not taken for a success,
which needs words of its own.
"""

import re

_SHORT_CHARACTERS = 400
_SHORT_LINES = 3

# How a result begins that is an error message, after up to three marks such as "** ".
ERROR_OPENING = re.compile(
    r"\W{0,3}(?:"
    # "ValueError:", "Error 42" or "Error reading", but not "Error handling".
    r"(?:MCP )?[\w.]{0,80}(?:error|exception)"
    r"(?::|\]|\Z| -?\d| \(| (?:occurred|while|when|\w+ing\b)(?<!handling))"
    r"|(?:fatal|failed|failure)(?::|\Z| to )"
    r"|(?:could not|couldn't|unable to|cannot|invalid|unknown tool|timed out)\b"
    r"|an error occurred|permission denied|access (?:is )?denied|no such file|(?:\w+ )?not found"
    r"|ENOENT|EACCES|rate limit|quota exceeded|unauthori[sz]ed|forbidden"
    r"|错误|失败|エラー|오류|(?:fehler|erreur|erro|errore|fout|błąd|hata|ошибка) ?:"
    r"|fehler bei|erreur lors|erro ao|ошибка при|schwerwiegend:)",
    re.IGNORECASE,
)
# A first line that blames a step, as in "Pre-commit validation failed:".
_FAILED_STEP = re.compile(
    r"(?:[A-Za-z:-]+ ){1,3}(?:failed(?::| for | with )|hook (?:error|blocked))|No changes made to "
)
# Words that show an error anywhere in a short result. A count, as in "0 failed", does not.
_ERROR_PHRASE = re.compile(
    r"(?<!\d )\bfailed(?::| with | to )"
    r"|: (?:command not found|No such file or directory|Permission denied)"
    r"|\b(?:timed out|connection refused|does not exist|is not recognized as)\b|\*\*\* "
    r"|失败|失敗|拒绝访问|不是内部或外部命令|できません|실패|не удалось|отказано в доступе"
    r"|\b(?:fehlgeschlagen|verweigert|nicht gefunden|échec|échoué|introuvable|accès refusé"
    r"|denegado|no se pudo|falló|falhou|acesso negado|non riuscit[oa]|accesso negato|mislukt)\b",
    re.IGNORECASE,
)
# What a harness or a guard says of a call that it did not let run.
_REFUSAL = re.compile(
    r"\W{0,3}(?:blocked|denied|rejected|refused|not (?:allowed|permitted))(?:[:.]| by |\Z)"
    r"|Permission (?:to|for) [^\n]{0,300}(?:denied|rejected|not granted)"
    r"|[^\n]{0,40}requested permissions? to [^\n]{0,300}haven't granted"
    r"|(?:(?:the|this|your) )?"
    r"(?:tool|call|command|action|operation|execution|write|edit|exec|patch)"
    r"(?: \S+){0,2}? (?:(?:was|is|has been) )?"
    r"(?:blocked|denied|rejected|disabled|not (?:allowed|permitted|approved|executed|run)"
    r"|(?:requires|needs) (?:\w+ )?(?:approval|permission|confirmation))\b"
    r"|(?:\S+ ){1,3}(?:denied|blocked|rejected) (?:this|the) (?:tool|call|command|action)",
    re.IGNORECASE,
)

_DONE_WORDS = (
    r"success(?:ful|fully)?|succeeded|ok|done|completed?|finished|created|sent|added|updated|posted"
    r"|saved|wrote|written|edited|modified|replaced|inserted|appended|applied|patched|deleted"
    r"|removed|moved|renamed|copied|uploaded|published|deployed|merged|pushed|committed|submitted"
    r"|booked|scheduled|confirmed|paid|refunded|transferred|delivered|installed|stored|recorded"
)
_SUCCESS_OPENING = re.compile(rf"\W{{0,3}}(?:{_DONE_WORDS})\b(?! 0\b| no)", re.IGNORECASE)
_SUCCESS = re.compile(
    rf"\b(?:{_DONE_WORDS}|configured|upgraded|placed|issued|queued|is now|set to)\b"
    r"|\b(?:has been|was) made\b|\b(?:tests?|checks?|\d+) passed\b|\brows? affected\b"
    r"|\b(?:erfolgreich|gesendet|gespeichert|erstellt|succès|envoyée?|enregistrée?|créée?|éxito"
    r"|correctamente|exitosamente|enviad[oa]|guardad[oa]|sucesso|успешно|отправлен\w?)\b"
    r"|成功|已(?:发送|保存|创建|更新|完成|写入)|(?:完了|送信|保存|作成)しました|성공|완료",
    re.IGNORECASE,
)
# Words that speak against a success, wherever they stand.
_SETBACK = re.compile(
    r"\b(?:not|never|cannot|unable|fail\w*|errors?|false|unsuccessful|partial(?:ly)?|bounced|again"
    r"|retry|exceeded|limit reached|awaiting|wait(?:ing)?|denied|blocked|rejected|refused|declined"
    r"|skipped|aborted|expired|dry.run|rolled back|connection (?:reset|lost|closed)"
    r"|timed out|on hold|for (?:\w+ )?(?:approval|confirmation)"
    r"|(?:execution|call|request|apply) cancell?ed|0 (?:of|sent)"
    r"|nicht|kein\w*|fehler|abgelehnt|verweigert|abgebrochen|gesperrt|pas|aucune?|erreur|refusée?|impossible"
    r"|no se|rechazad[oa]|não|non|nie|niet|не|ошибка)\b|n['\u2019]t\b|[不未没无]|ません|않|못",
    re.IGNORECASE,
)
# Beside a word of success, these may deny it, or tell of what is still to happen.
_DOUBT = re.compile(
    r"\b(?:no|nothing|none|only|must|be|being|before|until|unless|if|when|once|but|would|already"
    r"|previously|another|since|needs?|requires?|required|pending|externally|sans|sin)\b|\?",
    re.IGNORECASE,
)
# Paths, quotations and counts of nothing, whose words say nothing of the outcome.
_ASIDE = re.compile(
    r"""(?<!\S)\S*?(?:[/\\]|\w\.\w)(?:\S*[^\s.!])?|"[^"]*"|`[^`]*`|(?<!\w)'[^']*'"""
    r"|\b(?:0|[Nn]o|without) (?:fail|error)\w*"
)
_SENTENCE_END = re.compile(r"[.!] |\n")
# What well-known programs and editors print when they have done their work.
_PUSHED = r"^ *+\+? *+[0-9a-f]{7,}\.{2,3}[0-9a-f]{7,} +\S+ -> |^ [*-] \[(?:new|deleted)"
_PUSH_RECEIPT = re.compile(rf"{_PUSHED}|^Everything up-to-date", re.MULTILINE)
_RECEIPT = re.compile(
    rf"{_PUSH_RECEIPT.pattern}|^\[[^\]\n]{{1,200}} [0-9a-f]{{7,}}\] |^Fast-forward$|^Merge made by "
    r"|^Saved working directory|^Dropped refs/stash|^\+ \S+@\d|^Apply complete!|: digest: sha256:"
    r"|\Ahttps://\S+/(?:pull|issues|releases)/\S+\Z|\A\[File: |\AHTTP(?:/[\d.]+)? 20\d\b"
    r"|^STATUS: deployed$|^View at:$|^Submitted batch job \d|^ ?\d+ files? changed, "
    r"|\A(?:renamed )?'[^'\n]+' -> '"
    r"|\A(?:diff --git |--- \S.*\n\+\+\+ |Index: )|\A(?:true|True|20[0-4])\Z",
    re.MULTILINE,
)
_NO_OUTPUT = re.compile(
    r"[(\[<]?(?:no (?:output|content)|empty|Tool ran without output[\w ]*"
    r"|[\w ]{0,20}completed with no output"
    r"|Your command ran successfully and did not produce any output)[)\]>.]?|",
    re.IGNORECASE,
)


def is_short(text: str) -> bool:
    return len(text) <= _SHORT_CHARACTERS and text.count("\n") < _SHORT_LINES


def is_silence(text: str) -> bool:
    """Tell whether a result is empty, or is a harness's way of saying so."""
    return bool(_NO_OUTPUT.fullmatch(text))


def is_refusal(text: str) -> bool:
    return bool(_REFUSAL.match(text))


def blames_a_step(text: str) -> bool:
    return bool(_FAILED_STEP.match(text)) and not _SUCCESS_OPENING.match(text)


def mentions_error(text: str) -> bool:
    """Tell whether a short result names an error, other than in what it says that it created."""
    if not is_short(text) or _SUCCESS_OPENING.match(text):
        return False
    # An editor goes on to quote the file that it has changed.
    first_line = text.partition("\n")[0]
    judged = first_line if first_line.endswith(":") and says_it_worked(first_line) else text
    return bool(_ERROR_PHRASE.search(judged))


def hints_at_setback(text: str) -> bool:
    """Tell whether a short result opens with words that a success would hardly have."""
    return len(text) <= _SHORT_CHARACTERS and bool(_SETBACK.search(_first_sentences(text)[0]))


def receipt_in(text: str) -> str:
    """Return the first line by which a known program reports its work, or nothing."""
    found = _RECEIPT.search(text)
    if not found:
        return ""
    return text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0].strip()


def has_push_receipt(text: str) -> bool:
    return bool(_PUSH_RECEIPT.search(text))


def says_it_worked(text: str, verb: str = "") -> bool:
    """Tell whether the first sentence reports a success. `verb` is what the tool was to do."""
    sentence, *later = _first_sentences(text)
    if later and ERROR_OPENING.match(later[0]):
        return False
    if _SUCCESS_OPENING.match(sentence):
        # What follows a colon is the title of the thing that was made.
        title_at = sentence.find(": ", len("Successfully"))
        return not _is_doubtful(sentence[:title_at] if title_at > 0 else sentence)
    if _is_doubtful(sentence):
        return False
    past_forms = {f"{verb}d", f"{verb}ed", f"{verb}{verb[-1]}ed"} if verb else set()
    words = re.findall(r"\w+", sentence.lower())
    return bool(_SUCCESS.search(sentence)) or not past_forms.isdisjoint(words)


def _first_sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(_ASIDE.sub("_", text[:_SHORT_CHARACTERS]), maxsplit=2)[:2]


def _is_doubtful(sentence: str) -> bool:
    return bool(_SETBACK.search(sentence) or _DOUBT.search(sentence))
