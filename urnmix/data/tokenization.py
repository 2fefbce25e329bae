"""Tokenizing text in any script, and normalizing the spelling of tokens."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from urnmix.data.schema import TextRules
from urnmix.data.stop_words import resolve_stop_words
from urnmix.errors import validate_choice, validate_integer

# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces.
_UNSPACED_RANGES = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u9fff\U00020000-\U0002ffff"
)
_UNSPACED_RUN_PATTERN = re.compile(f"[{_UNSPACED_RANGES}]+")
# Soft hyphens, joiners and the Arabic tatweel do not affect spelling. Keyed by rules version.
_CLEANUP_TABLES: dict[int, dict[int, Any]] = {
    1: {0xAD: None},
    2: str.maketrans("’ʼ‘", "'''", "\xad\u200c\u200d\u2060\ufeff\u0640"),
}
_URL_PATTERN = re.compile(r"https?://[!-~]+")
_PERSIAN_TO_ARABIC = str.maketrans(
    "یک", "يك"
)  # keyboards differ in which form of these two they type


@cache
def _compile_token_pattern(version: int, is_ascii: bool) -> re.Pattern[str]:
    """Return the pattern for words and, unless ``is_ascii``, for runs of an unspaced script."""
    letter = r"\w"
    if not is_ascii:  # \w alone would split words at their vowel signs
        combining_marks = (
            char for char in map(chr, range(0x300, 0x11400)) if unicodedata.category(char)[0] == "M"
        )
        letter = f"(?:(?![{_UNSPACED_RANGES}])[\\w{''.join(combining_marks)}])"
    word = f"{letter}{{2,}}" if version == 1 else f"{letter}+(?:'{letter}+)*"
    if is_ascii:
        return re.compile(word, re.ASCII)
    return re.compile(f"([{_UNSPACED_RANGES}]+)|({word})")


def tokenize_text(text: str, version: int) -> list[str]:
    """Return the lower-case tokens of ``text``. An unspaced script yields character bigrams."""
    if version > 1 and "://" in text:
        text = _URL_PATTERN.sub(" ", text)
    if text.isascii():
        return _compile_token_pattern(version, True).findall(text.lower())
    text = unicodedata.normalize("NFKC", text.translate(_CLEANUP_TABLES[version])).lower()
    words = []
    for run, word in _compile_token_pattern(version, False).findall(text):
        if word:
            words.append(word)
        else:
            words += [run[start : start + 2] for start in range(max(len(run) - 1, 1))]
    return words


def _normalize_word(word: str) -> str:
    return word.casefold().replace("i\u0307", "i").translate(_PERSIAN_TO_ARABIC)


def build_text_rules(
    stop_words: str | Sequence[str] | None, stem: str | None, ngrams: int
) -> TextRules:
    """Validate the tokenization settings, and return them as rules to reuse on new documents."""
    if stem is not None:
        import snowballstemmer

        validate_choice("stem", stem, snowballstemmer.algorithms())
    stop_tokens = set()
    for entry in resolve_stop_words(stop_words, stem):
        is_clitic = entry.startswith("'") or entry.endswith("'")
        stop_tokens |= {entry.lower()} if is_clitic else set(tokenize_text(entry, 2))
    return TextRules(sorted(stop_tokens), stem, validate_integer("ngrams", ngrams, 1, 5), 2)


def build_word_filter(rules: TextRules) -> Callable[[str], str]:
    """Return a function that strips a word's clitics, or returns "" for a word to discard."""
    if rules.version == 1:
        stop_tokens = frozenset(rules.stop_words)
        return lambda word: "" if word in stop_tokens else word
    stop_tokens = frozenset(map(_normalize_word, rules.stop_words))

    def filter_word(word: str) -> str:
        if _normalize_word(word) in stop_tokens:
            return ""
        head, _, rest = word.partition("'")
        if rest and f"{head}'" in stop_tokens:
            return filter_word(rest)
        rest, _, tail = word.rpartition("'")
        if rest and f"'{tail}" in stop_tokens:
            return filter_word(rest)
        is_long_enough = len(word) > 1 or _UNSPACED_RUN_PATTERN.match(word)
        return word if is_long_enough and any(map(str.isalpha, word)) else ""

    return filter_word


def build_word_normalizer(rules: TextRules) -> Callable[[str], str]:
    """Return a function that maps a word's spellings and, if stemming, inflections to one key."""
    stem: Callable[[str], str] = str
    if rules.stem:
        import snowballstemmer

        stem = snowballstemmer.stemmer(rules.stem).stemWord
    if rules.version == 1:
        return stem
    return lambda word: _normalize_word(stem(word))


def estimate_word_count(text: str) -> float:
    """Estimate the number of words in the first 2,000 characters of ``text``, in any script."""
    text = text[:2000]
    unspaced_length = 0 if text.isascii() else sum(map(len, _UNSPACED_RUN_PATTERN.findall(text)))
    return max(len(text.split()), unspaced_length / 1.5)
