"""Stop word lists, by language."""

from collections.abc import Sequence

from urnmix.errors import validate_choice

# These languages have the short lists of the Snowball project and NLTK, which bm25s ships.
_SNOWBALL_LANGUAGES = """danish dutch english french german italian norwegian portuguese russian
spanish swedish turkish"""
# The others have only the longer lists of the Stopwords ISO collection.
_ISO_CODES = {
    **{"arabic": "ar", "armenian": "hy", "basque": "eu", "catalan": "ca", "czech": "cs"},
    **{"esperanto": "eo", "estonian": "et", "finnish": "fi", "greek": "el", "hindi": "hi"},
    **{"hungarian": "hu", "indonesian": "id", "irish": "ga", "lithuanian": "lt", "persian": "fa"},
    **{"polish": "pl", "romanian": "ro", "sesotho": "st", "ukrainian": "uk"},
}
LANGUAGES = sorted([*_SNOWBALL_LANGUAGES.split(), *_ISO_CODES])
_STEMMER_LANGUAGES = {"porter": "english", "earlymodernenglish": "english", "dutch_porter": "dutch"}
_EXTRA_ENGLISH_WORDS = """also although across along among another around cannot can't could either
else every however might must neither onto ought shall since therefore though thus toward towards
unless upon us via whether whose within without would yet 's 'd 'll 'm 're 've"""


def resolve_stop_words(stop_words: str | Sequence[str] | None, stem: str | None) -> list[str]:
    """Expand the argument ``stop_words`` to a list. An apostrophe at one end marks a clitic."""
    if isinstance(stop_words, str):
        validate_choice("stop_words, unless a list,", stop_words, ["auto", "none", *LANGUAGES])
        entries = [stop_words]
    else:
        entries = [str(word) for word in stop_words or ()]
    if not entries or entries[0] not in ("auto", *LANGUAGES):
        return [] if stop_words == "none" else entries
    language, *extra_words = entries
    if language == "auto":
        language = _STEMMER_LANGUAGES.get(stem or "", stem or "english")
    if language not in LANGUAGES:
        return extra_words
    return _load_stop_words(language) + extra_words


def _load_stop_words(language: str) -> list[str]:
    if language in _ISO_CODES:
        import stopwordsiso

        words = set(stopwordsiso.stopwords(_ISO_CODES[language]))
    else:
        from bm25s import stopwords

        name = "EN_PLUS" if language == "english" else language.upper()
        words = set(getattr(stopwords, f"STOPWORDS_{name}"))
    if language == "english":  # the list includes contraction fragments, such as "won" and "ll"
        fragments = {word.removesuffix("'t") for word in words if word.endswith("'t")}
        words -= fragments | {"ain", "ll", "ma", "re", "ve"}
        words |= set(_EXTRA_ENGLISH_WORDS.split())
    if language in ("catalan", "french", "italian"):
        words |= {f"{word}'" for word in words if len(word) < 5}
    return sorted(words)
