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
    r"|错误|失败|エラー|오류|(?:fehler|erreur|erro|errore|fout|błąd|hata|ошибка) ?:)",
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
    r"|(?:(?:the|this|your) )?(?:tool|call|command|action|operation|execution|write|edit|exec|patch)"
    r"(?: \S+){0,2}? (?:(?:was|is|has been) )?"
    r"(?:blocked|denied|rejected|not (?:allowed|permitted|approved|executed|run)"
    r"|requires (?:\w+ )?(?:approval|permission|confirmation))\b",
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
    rf"\b(?:{_DONE_WORDS}|passed|configured|is now|set to|(?:has been|was) (?:made|placed|issued))\b"
    r"|\b(?:erfolgreich|gesendet|gespeichert|erstellt|succès|envoyée?|enregistrée?|créée?|éxito"
    r"|correctamente|exitosamente|enviad[oa]|guardad[oa]|sucesso|успешно|отправлен[оа]?)\b"
    r"|成功|已(?:发送|保存|创建|更新|完成|写入)|(?:完了|送信|保存|作成)しました|성공|완료",
    re.IGNORECASE,
)
# With one of these, a word of success may be denied, or tell of what is still to happen.
_DOUBT = re.compile(
    r"\b(?:not|no|nothing|none|never|cannot|unable|fail\w*|errors?|only|must|be|being|before|until"
    r"|unless|if|when|once|but|would|already|previously|another|since|needs?|requires?|required"
    r"|pending|awaiting|denied|blocked|rejected|refused|declined|skipped|aborted|expired|dry.run"
    r"|nicht|kein\w*|pas|aucune?|sans|sin|não|non|не)\b|n['\u2019]t\b|\?|[不未没无]|ません|않|못",
    re.IGNORECASE,
)
# Paths, quotations and counts of nothing, whose words say nothing of the outcome.
_ASIDE = re.compile(r"""\S*[/\\]\S*|"[^"]*"|`[^`]*`|(?<!\w)'[^']*'|\b0 (?:fail|error)\w*""")
_SENTENCE_END = re.compile(r"[.!] |\n")
# What well-known programs and editors print when they have done their work.
_RECEIPT = re.compile(
    r"^ *\+? *[0-9a-f]{7,}\.{2,3}[0-9a-f]{7,} +\S+ -> |^ \* \[new (?:branch|tag)\]"  # git push
    r"|^Everything up-to-date|^\[[^\]\n]{1,200} [0-9a-f]{7,}\] |^Fast-forward$|^Merge made by "
    r"|^Saved working directory|^Dropped refs/stash|^\+ \S+@\d|^Apply complete!|: digest: sha256:"
    r"|\Ahttps://\S+/(?:pull|issues|releases)/\S+\Z|\A\[File: |\AHTTP(?:/[\d.]+)? 20\d\b"
    r"|\A(?:diff --git |--- \S.*\n\+\+\+ |Index: )|\A(?:true|True|20[0-4])\Z",
    re.MULTILINE,
)
_NO_OUTPUT = re.compile(
    r"[(\[<]?(?:no (?:output|content)|empty|Tool ran without output[\w ]*"
    r"|[\w ]{0,20}completed with no output)[)\]>.]?|",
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
    return is_short(text) and not _SUCCESS_OPENING.match(text) and bool(_ERROR_PHRASE.search(text))


def has_receipt(text: str) -> bool:
    return bool(_RECEIPT.search(text))


def says_it_worked(text: str, verb: str = "") -> bool:
    """Tell whether the first sentence reports a success. `verb` is what the tool was to do."""
    opening = _ASIDE.sub("_", text[:_SHORT_CHARACTERS])
    sentence = _SENTENCE_END.split(opening, maxsplit=1)[0]
    if _SUCCESS_OPENING.match(sentence):
        # What follows a colon is the title of the thing that was made.
        title_at = sentence.find(": ", len("Successfully"))
        return not _DOUBT.search(sentence[:title_at] if title_at > 0 else sentence)
    if _DOUBT.search(sentence):
        return False
    past_forms = {f"{verb}d", f"{verb}ed", f"{verb}{verb[-1]}ed"} if verb else set()
    words = re.findall(r"\w+", sentence.lower())
    return bool(_SUCCESS.search(sentence)) or not past_forms.isdisjoint(words)
