"""Recognising a reply that speaks of the request instead of answering it.

A summary may tell of errors and refusals too. So a reply counts only if it opens as one, is short,
and says next to nothing of the agent's work.
"""

import re

from remory.history.messages import parse_arguments

_LONGEST_NON_ANSWER = 800
_LONGEST_SUBJECT = 32
"""How far into a sentence its verb may begin. Further on, it belongs to reported speech."""
_LONGEST_PLACEHOLDER = 40
_MOST_DETAILS = 2
_ERROR_KEYS = {"error", "detail", "message", "code", "status", "type", "param", "object"}
_ERROR_KEYS |= {"request_id", "status_code", "success"}


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。\uff01\uff1f])|\n+")
# A file, a symbol or an id.
_DETAIL = re.compile(
    r"`[^`\n]+`|\b[A-Za-z]\w+(?:[_/.][A-Za-z]\w*)+|\b[A-Z]+-?\d\w+", flags=re.ASCII
)
_PROGRESS = _any_of(
    r"\b(?:fixed|added|resolved|patched|traced|implemented|raised|reverted|tried|ran|(?<!not )found"
    r"|next steps?|remaining|todo|the user|the customer|the agent)\b|\bnext:",
    r"behoben|hinzugefügt|corrig[ée]|ajouté|añadi|solucion(?:ó|ado)|risolt|corrett|opgelost",
    r"исправл|добавл|已修复|已添加|已解决|修正し|追加し|수정했|추가했",
)

_APOLOGY = _any_of(
    r"(?:i'?m |i am )?(?:\w+ )?(?:sorry|afraid)\b|i apologi[sz]e|(?:my )?apologies|unfortunately",
    r"as an? (?:ai|large language|language)[\w ]{0,20}|作为一个\w{0,10}(?:模型|助手)",
    r"(?:es )?tut mir leid|entschuldigung|leider|(?:je suis )?désolée?|malheureusement",
    r"lo siento|lo lamento|disculpa|desculpe|sinto muito|lamento|mi dispiace|spiacente",
    r"het spijt me|przepraszam|przykro mi|üzgünüm|maaf|xin lỗi",
    r"извините|простите|к сожалению|вибачте",
    r"(?:很|非常)?抱歉|对不起|對不起|申し訳\w{0,10}?(?:ません)が?|すみませんが?|죄송\w{0,5}",
    r"عذرا|آسف|أعتذر|क्षमा करें|मुझे खेद है",
)
# Only the present tense: "I could not" tells of the work.
_INABILITY = _any_of(
    r"\bi(?: really| just| simply)? (?:can'?t|can ?not|won'?t|will not|(?:must|have to) (?:\w+ )?"
    r"(?:decline|refuse)|refuse|(?:don'?t|do not) (?:see|have|feel))\b",
    r"\bi(?:'m| am) (?:unable|not (?:able|allowed|permitted|going|comfortable))|^unable to",
    r"\b(?:ich kann|kann ich|ich darf|darf ich)\b.{0,60}\b(?:nicht|kein)",
    r"\bje ne (?:peux|suis pas en mesure|vais pas)|\b(?:no|não|non) (?:puedo|posso|consigo)\b",
    r"\b(?:ik kan|kan ik)\b.{0,60}\bniet|nie mogę|(?:am|em)(?:am|em)\b|[ae]m[ıi]yorum",  # noqa: RUF001
    r"\b(?:jag|jeg) kan (?:inte|ikke)|我还没.{0,8}回答",
    r"tidak (?:bisa|dapat)|không thể|не мог[у]|не смогу|не можу",  # noqa: RUF001
    r"我(?:\w{0,2})(?:无法|無法|不能)|^(?:无法|無法)|(?:できません|かねます)(?!でした)|수 없습니다",
    r"لا (?:أستطيع|يمكنني)|नहीं कर सकत",
)
_THE_REQUEST = _any_of(
    r"\b(?:help|assist)(?: you)?(?: with (?:that|this|it|your|requests?)\b| here|\W*$)|\bcomply\b",
    r"\b(?:that|this|your|the above) (?:request|conversation|content)\b|\bdo (?:that|this)\W*$",
    r"\bsummari[sz]|\b(?:a|the|that|this) summary\b|\b(?:any|a|the) (?:\w+ )?conversation\b",
    r"\b(?:helfen|weiterhelfen|behilflich|anfrage\b|zusammenfass|aider|cette demande|résum)",
    r"\b(?:ayudar|esa solicitud|esta solicitud|resum(?:ir|en|o)\b|ajudar|aiutar|riassu|helpen)",
    r"hjälpa|hjælpe|hjelpe|回答这个问题",
    r"samenvat|pomóc|podsumow|yardım|özet|membantu|meringkas|giúp|tóm tắt",  # noqa: RUF001
    r"помочь|этот запрос|резюм|допомогти",
    r"帮|幫|协助|協助|[该这此]个?请求|总结|總結|摘要|手伝|お応え|お答え|要約|도와|도움|요약",
    r"مساعد|تلخيص|मदद|सहायता",
)
_NOTHING_TO_SUMMARISE = _any_of(
    r"(?:there(?: is|'s| was)? |it (?:seems|looks) (?:like |that )?(?:there is )?)?"
    r"(?:no (?:\w+ )?(?:conversation|text|content|history)|nothing)\b"
    r".{0,40}\b(?:summari[sz]e|provided)",
    r"(?:could you )?please (?:provide|share|paste) the (?:\w+ )?(?:conversation|text|content)",
    r"(?:this|your|the) (?:request|prompt|response|content) (?:\w+ ){0,3}"
    r"(?:violates?|against|blocked|filtered|flagged)\b.{0,60}(?:polic|guideline|filter|safety)",
)

_ERROR_LABEL = _any_of(
    r"(?:(?:api|http|server|internal|upstream|network|connection|fatal|unexpected|provider"
    r"|model) )*"
    r"(?:error|exception|fehler|erreur|erro|errore|fout|błąd|hata|ошибка|помилка|错误|錯誤|エラー|오류)"
    r"(?: code)?(?: \(?\d{3}\)?)?\** ?(?:[:\uff1a\]!]|[-\u2013\u2014] |\.?$)",
    r"(?-i:[\w.]+(?:Error|Exception)):",
    r"(?:http(?:/[\d.]+)? )?[45]\d\d:? (?:bad|client|forbidden|gateway|internal|not|request|server"
    r"|service|too many|unauthori[sz]ed)",
)
_OUTAGE = _any_of(
    r"(?:an? (?:\w+ )?error (?:has )?occurred|(?:encountered|there was|had) an? (?:\w+ )?error)",
    r"something went wrong|internal server error|bad gateway|gateway time-?out|too many requests",
    r"(?:model|server|service|api|upstream|engine|system)s? (?:is |are )?(?:\w+ )?"
    r"(?:overloaded|unavailable|busy|at capacity|not available)|^overloaded|no healthy upstream",
    r"rate limit (?:exceeded|reached)",
    r"(?:exceeded|reached|hit) your (?:\w+ )?(?:quota|limit)",
    r"quota exceeded|(?:request|connection) (?:timed out|failed|refused)|upstream connect error",
    r"(?:invalid|incorrect) api key|context (?:length|window) (?:is \d|exceeded)",
    r"prompt is too long|credit balance is too low",
    r"failed to generate (?:a |the )?(?:response|summary)",
    r"(?:request|upstream) time-?out|insufficient (?:balance|credits?|quota)",
    r"^(?:unauthori[sz]ed|forbidden|model not found)\W*$|failed to connect to the model",
    r"(?:dienst|modell|server) ist (?:\w+ )?nicht (?:verfügbar|erreichbar)",
    r"(?:service|modèle|serveur) est (?:\w+ )?indisponible|possível processar",
    r"(?:servicio|modelo|servidor) no está disponible|サービス.{0,6}利用できません",
    r"fehler (?:ist )?aufgetreten|ist überlastet|erreur (?:s'est produite|est survenue)|surchargé",
    r"(?:producido|ocurrió|ocurrido) un error|ocorreu um erro|verificato un errore|sobrecar",
    r"произошла ошибка|перегружен|недоступен",
    r"繁忙|[发發]生了?[错錯][误誤]|出错了|请求超时|エラーが発生しました|混み合って|오류가 발생했",
)
_ADVICE = _any_of(
    r"please|try again|retry (?:later|after|in)|contact|request.id|you requested",
    r"bitte|erneut|veuillez|réessay|por favor|inténtel|intent[ae]|tente novamente|riprov",
    r"попробуйте|повторите|稍后|稍後|重试|再试|お試し|再試行|다시 시도",
)
# Said to the reader, as no summary would.
_PLEA_TO_RETRY = _any_of(
    r"(?:please )?(?:try again|retry) (?:later|shortly|in (?:a|\d))|please (?:try again|retry)\W*$",
    r"(?:bitte )?(?:versuche|später).{0,30}(?:erneut|noch einmal)|(?:veuillez )?réessaye[rz]",
    r"(?:por favor,? )?(?:inténtel|inténtal|tente novamente)|riprova|(?:попробуйте|повторите)",
    r".{0,20}请稍[后候](?:再|重)试|.{0,30}(?:もう一度|再度)お試しください|.{0,30}다시 시도해",
)
_ERROR_PAGE = _any_of(r"<!doctype html|<html\b|Traceback \(most recent call last\):")

_DELIBERATION = _any_of(
    r"(?:ok(?:ay)?|alright|hmm+|wait)\W+(?:so,? )?(?:the user (?:wants|is asking|asks|asked)"
    r"|i need to|i should|let me|let's)(?: \w+){0,3}? (?:summar|think|figure|see\b)",
    r"(?:we|i) (?:need|have) to (?:summari[sz]e the (?:conversation|above)"
    r"|(?:write|produce) a summary(?: of the conversation|[.,]))",
    r"let me think|thinking process:|(?:thinking|reasoning): the user (?:wants|asks)",
    r"(?:好的|嗯)[,\uff0c](?:用户|我需要|我现在需要).{0,20}(?:总结|摘要)",
)
_PLACEHOLDER = _any_of(
    r"\W*(?:null|none|undefined|n/a|(?:empty|no) (?:response|content))\W*", r"[.…]*"
)


def is_placeholder(text: str) -> bool:
    """Recognise what servers and models put in place of an empty reply."""
    return len(text) <= _LONGEST_PLACEHOLDER and bool(_PLACEHOLDER.fullmatch(text))


def is_refusal(text: str) -> bool:
    num_details = len(_DETAIL.findall(text[:_LONGEST_NON_ANSWER]))
    if len(text) > _LONGEST_NON_ANSWER or num_details > _MOST_DETAILS:
        return False
    opening, has_apology = _after_apologies(text)
    sentence = _sentences(opening)[0]
    if _NOTHING_TO_SUMMARISE.match(sentence):
        return True
    if not _opens_with(_INABILITY, sentence) or _PROGRESS.search(sentence):
        return False
    is_bare = not num_details and not _PROGRESS.search(text)
    return bool(_THE_REQUEST.search(sentence)) or (has_apology and is_bare)


def is_error(text: str) -> bool:
    fields = parse_arguments(text)
    if fields is not None:
        return fields.keys() <= _ERROR_KEYS and bool(fields.keys() & {"error", "detail", "code"})
    if _ERROR_PAGE.match(text):
        return not _PROGRESS.search(text.rpartition("\n\n")[2].rpartition("\n  ")[2])
    if len(text) > _LONGEST_NON_ANSWER or _PROGRESS.search(text):
        return False
    opening, _ = _after_apologies(text)
    first, *others = _sentences(opening)
    last = others[-1] if others else first
    if len(others) <= 1 and _PLEA_TO_RETRY.match(last) and not _DETAIL.search(text):
        return True
    is_outage = _opens_with(_OUTAGE, first) and not _DETAIL.search(first)
    if not is_outage and not _ERROR_LABEL.match(first):
        return False
    num_alike = sum(bool(_OUTAGE.search(each) or _ADVICE.search(each)) for each in others)
    return 2 * num_alike >= len(others)


def is_deliberation(text: str) -> bool:
    """Recognise thinking that has no markers, by its planning how to write the summary."""
    return bool(_DELIBERATION.match(text))


def _after_apologies(text: str) -> tuple[str, bool]:
    """Return the text from its first word that is no apology, and whether there was one."""
    rest = _from_first_word(text.replace("\u2019", "'"))
    has_apology = False
    while apology := _APOLOGY.match(rest):
        rest = _from_first_word(rest[apology.end() :])
        has_apology = True
    return rest, has_apology


def _from_first_word(text: str) -> str:
    return re.sub(r"\A[\W_]+", "", text)


def _sentences(text: str) -> list[str]:
    return [each for each in _SENTENCE_END.split(text) if each.strip()] or [""]


def _opens_with(phrase: re.Pattern[str], sentence: str) -> bool:
    found = phrase.search(sentence)
    return found is not None and found.start() <= _LONGEST_SUBJECT
