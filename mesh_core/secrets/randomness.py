"""Distinguishes generated keys and passwords from words, numbers, dates and identifiers."""

import re

# Non-ASCII text is never part of a generated key.
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]+")
_SEGMENT = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
# Notations that look random: a timestamp, a `strftime` format, a JVM flag, a nucleotide sequence.
_NOTATION = re.compile(
    r"(?<![A-Za-z0-9])(\d{4}-?\d\d-?\d\dT\d\d(:?\d\d){0,2}Z?|(%[A-Za-z][-:/_.T]?){3,12}Z?"
    r"|-XX:[+-]?[A-Za-z0-9]{1,64}|[ACGTUN]{12,}+)(?![A-Za-z0-9])"
)
_HEXADECIMAL_KEY = re.compile(
    r"(?i)(?=[0-9]{0,20}[a-f])[0-9a-f]{16}|[0-9]{21}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)
_LICENSE_KEY = re.compile(
    r"\b(?=[\d-]{0,24}[A-Z])(([A-Z\d]{4}-){3}[A-Z\d]{4}|([A-Z\d]{5}-){3}[A-Z\d]{5})\b"
)
_VOWEL = re.compile(r"(?i)[aeiouy]")
_CONSONANT_CLUSTER = re.compile(r"(?i)[^aeiouy]{5}|q[^u]|[jvx][^aeiouyptc]")
# An `@` before a domain or a date belongs to an email address or a version.
_PASSWORD_SYMBOL = re.compile(r"[!#$%&*^]|@(?![\w-]{1,63}\.\w|\d{8})")
_SYMBOL = re.compile(r"[^A-Za-z0-9_.,:/@=-]")

# One run of this length is sufficient. The lengths of shorter runs are summed.
_MIN_RUN_LENGTH = 10
_MIN_TOTAL_RANDOM_LENGTH = 12
_MIN_PASSWORD_LENGTH = 8


def has_random_substring(text: str) -> bool:
    words = _NOTATION.sub(" ", text).split()
    list_items = (item for word in words for item in word.split(","))
    return any(map(_is_password, words)) or any(map(_is_key, list_items))


def _is_key(word: str) -> bool:
    if _HEXADECIMAL_KEY.search(word) or _LICENSE_KEY.search(word):
        return True
    lengths = [len(run) for run in _ALPHANUMERIC_RUN.findall(word) if _is_random_run(run)]
    return sum(lengths) >= _MIN_TOTAL_RANDOM_LENGTH or max(lengths, default=0) >= _MIN_RUN_LENGTH


def _is_password(word: str) -> bool:
    """Returns whether `word` has mixed case and a symbol, and a digit or a low word ratio."""
    if len(word) < _MIN_PASSWORD_LENGTH or "://" in word or not word.isascii():
        return False
    if word in (word.lower(), word.upper()):
        return False
    if _PASSWORD_SYMBOL.search(word) and any(map(str.isdigit, word)):
        return True
    return len(word) >= 12 and bool(_SYMBOL.search(word)) and _compute_word_ratio(word) < 0.4


def _is_random_run(run: str) -> bool:
    if len(run) < 4 or run.isdigit():
        return False
    segments = _SEGMENT.findall(run)
    if len(segments) <= 2:
        # A word, an abbreviation, or either with a number, such as `sha256` or `ENSG00000141510`.
        long_words = (segment for segment in segments if len(segment) >= 12 and segment.isalpha())
        return not all(map(_is_pronounceable, long_words))
    is_long = len(run) >= 16
    if is_long and sum(map(str.isdigit, segments)) >= 2:
        return True
    min_word_ratio = 0.8 if is_long else 0.6
    return _compute_word_ratio(run) < min_word_ratio or len(run) < 3 * len(segments) - 4


def _compute_word_ratio(text: str) -> float:
    """Returns the fraction of the characters of `text` that are in pronounceable segments."""
    words = (word for word in _SEGMENT.findall(text) if len(word) >= 3 and _is_pronounceable(word))
    return sum(map(len, words)) / len(text)


def _is_pronounceable(segment: str) -> bool:
    has_vowels = len(_VOWEL.findall(segment)) >= 0.2 * len(segment)
    return has_vowels and not _CONSONANT_CLUSTER.search(segment)
