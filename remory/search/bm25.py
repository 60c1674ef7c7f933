"""Ranking texts by the words that they share with a query.

Not the bm25s library: importing it starts JAX wherever that is installed, and this runs in the agent's process.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

_SATURATION = 1.2
_LENGTH_WEIGHT = 0.75

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: scripts in which a space does not end each word.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U000323af"
)
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+")
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z][a-z])")


def terms_of(text: str) -> list[str]:
    """Words, with identifiers taken apart. Unspaced scripts give each character and each pair of them."""
    text = _CAMEL_HUMP.sub(" ", unicodedata.normalize("NFKC", text)).casefold()
    terms: list[str] = _WORD.findall(text)
    for run in _UNSPACED_RUN.findall(text):
        terms += [*run, *(run[at : at + 2] for at in range(len(run) - 1))]
    return terms


class Bm25:
    def __init__(self, texts: Iterable[str]) -> None:
        self._lengths: list[int] = []
        self._occurrences: defaultdict[str, list[int]] = defaultdict(list)
        for index, text in enumerate(texts):
            terms = terms_of(text)
            self._lengths.append(len(terms))
            for term in terms:
                self._occurrences[term].append(index)
        self._num_texts = sum(map(bool, self._lengths))
        self._mean_length = sum(self._lengths) / max(self._num_texts, 1)

    def known_terms(self, query: str) -> list[str]:
        """The query's terms that some text has, rarest first."""
        terms = [term for term in dict.fromkeys(terms_of(query)) if term in self._occurrences]
        return sorted(terms, key=lambda term: len(self._occurrences[term]))

    def scores(self, query: str) -> dict[int, float]:
        """By the text's index. Texts that share no term with the query are left out."""
        scores: defaultdict[int, float] = defaultdict(float)
        for term in self.known_terms(query):
            counts = Counter(self._occurrences[term])
            rarity = math.log(1 + (self._num_texts - len(counts) + 0.5) / (len(counts) + 0.5))
            for index, count in counts.items():
                length = 1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * self._lengths[index] / self._mean_length
                scores[index] += rarity * count / (count + _SATURATION * length)
        return dict(scores)
