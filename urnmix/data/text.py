"""Converting documents to a document-term count matrix."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from urnmix.data.cells import MISSING_MARKERS, format_cell
from urnmix.data.dataset import Dataset, to_canonical_csr
from urnmix.data.schema import Schema, TextRules
from urnmix.data.tokenization import build_word_filter, build_word_normalizer, tokenize_text
from urnmix.errors import InvalidDataError, validate_integer, validate_number

_MAX_WORD_COUNT = 10**6  # for one word in a document that consists of (word, count) pairs


class WordLimits(NamedTuple):
    """The limits on which words become features, as in scikit-learn's ``CountVectorizer``."""

    min_df: float | None = None
    max_df: float = 1.0
    max_features: int | None = None


class _Tokenizer:
    """Converts documents to normalized tokens, and counts the original spellings."""

    def __init__(self, rules: TextRules) -> None:
        self.rules = rules
        self.spelling_counts = Counter[str]()
        self.document_lengths: list[int] = []
        self.filter_word = build_word_filter(rules)
        self.normalize_word = build_word_normalizer(rules)
        self.get_token = cache(self._compute_token)

    def __call__(self, document: Any) -> list[str]:
        tokens = self._tokenize_document(document)
        self.document_lengths.append(len(tokens))
        return tokens

    def _compute_token(self, word: str) -> str:
        filtered_word = self.filter_word(word)
        return self.normalize_word(filtered_word) if filtered_word else ""

    def _tokenize_document(self, document: Any) -> list[str]:
        if not isinstance(document, str):  # a list of tokens is used unchanged
            return [str(token) for token in document]
        words = tokenize_text(document, self.rules.version)
        if self.rules.stem or not document.isascii():
            self.spelling_counts.update(words)
        return list(filter(None, map(self.get_token, words)))

    def format_terms(self, terms: list[str], known_features: Sequence[str] | None) -> list[str]:
        """Return each term as its match in ``known_features``, or in its most frequent spelling."""
        if self.rules.version == 1:
            return terms
        if known_features is not None:
            features_by_term = {
                " ".join(map(self.normalize_word, name.split())): name for name in known_features
            }
            return [features_by_term.get(term, term) for term in terms]
        ranked_spellings = sorted(
            self.spelling_counts.items(), key=lambda pair: (pair[1], -len(pair[0]), pair[0])
        )
        spellings = {self.get_token(word): self.filter_word(word) for word, _ in ranked_spellings}
        return [" ".join(spellings.get(word, word) for word in term.split(" ")) for term in terms]


def count_words(
    documents: Sequence[Any], rules: TextRules, vocabulary: WordLimits | list[str]
) -> Dataset:
    """Build a dataset of word counts from strings, lists of tokens or lists of (word, count).

    For new documents, ``vocabulary`` is a fitted model's features. Every word is then counted,
    without frequency limits, and it is not an error if there are none.
    """
    from sklearn.feature_extraction.text import CountVectorizer

    known_features = vocabulary if isinstance(vocabulary, list) else None
    limits = vocabulary if isinstance(vocabulary, WordLimits) else WordLimits(min_df=1)
    min_df, max_df, max_features = limits
    documents = [_normalize_document(row, document) for row, document in enumerate(documents)]
    if min_df is None:
        min_df = _choose_min_df(len(documents))
    for name, limit in (("min_df", min_df), ("max_df", max_df)):
        if isinstance(limit, float):
            validate_number(name, limit, 0, 1)
        else:
            validate_integer(name, limit)
    tokenizer = _Tokenizer(rules)
    vectorizer = CountVectorizer(
        tokenizer=tokenizer,
        token_pattern=None,
        lowercase=False,
        ngram_range=(1, rules.ngrams),
        min_df=min_df,
        max_df=max_df,
        max_features=max_features and validate_integer("max_features", max_features),
        dtype=np.int32,
    )
    try:
        counts = vectorizer.fit_transform(documents)
        terms = vectorizer.get_feature_names_out().tolist()
    except ValueError:
        if known_features is None:
            raise InvalidDataError(
                f"No word is left in the {len(documents):,} documents after removing stop "
                f"words and applying min_df={min_df} and max_df={max_df}. Check the text "
                "column, or loosen these settings."
            ) from None
        counts = sparse.csr_array((len(documents), 0), dtype=np.int32)
        terms = []
    counts.sort_indices()
    unigram_mask = np.array([rules.ngrams == 1 or " " not in term for term in terms], np.int32)
    has_raw_text = any(isinstance(document, str) and document for document in documents)
    empty_count = int((np.diff(counts.indptr) == 0).sum())
    steps = []
    if rules.stop_words and has_raw_text:
        steps.append("stop words removed")
    if rules.stem and has_raw_text:
        steps.append(f"stemmed as {rules.stem}")
    if known_features is None:
        steps.append(f"words kept if in {min_df} or more of the documents")
    else:
        steps.append("the fit will use the words that it knows")
    if empty_count:
        steps.append(f"{empty_count:,} documents are left empty")
    return Dataset(
        to_canonical_csr(counts),
        tokenizer.format_terms(terms, known_features) if has_raw_text else terms,
        np.arange(len(documents)),
        documents=documents,
        trimmed=np.maximum(tokenizer.document_lengths - counts @ unigram_mask, 0),
        schema=Schema(text=rules),
        notes=[f"{counts.sum():,} tokens; {'; '.join(steps)}."],
    )


def _choose_min_df(document_count: int) -> int:
    if document_count < 50:
        return 1
    return 2 if document_count < 2000 else 5


def _normalize_document(row: int, document: Any) -> Any:
    """Return ``document`` as a string or a sequence of tokens. A missing document becomes ""."""
    if isinstance(document, bytes):
        raise InvalidDataError(f"Row {row + 1} holds bytes, not text. Pass strings.")
    if not isinstance(document, list | tuple | np.ndarray | dict):
        text = document if isinstance(document, str) else format_cell(document)
        return "" if len(text) < 9 and text.strip().lower() in MISSING_MARKERS else text
    entries = list(document.items()) if isinstance(document, dict) else document
    if not any(isinstance(entry, list | tuple | np.ndarray) for entry in entries):
        return entries
    try:
        pairs = []
        for word, raw_count in entries:
            count = int(raw_count) if raw_count % 1 == 0 else raw_count
            pairs.append((word, validate_integer("count", count, 0, _MAX_WORD_COUNT)))
    except TypeError, ValueError:
        raise InvalidDataError(
            f"Row {row + 1} is neither a list of words nor one of (word, count) pairs. Give one "
            f"flat list for a document, with whole counts of at most {_MAX_WORD_COUNT:,}."
        ) from None
    return [str(word) for word, count in pairs for _ in range(count)]
