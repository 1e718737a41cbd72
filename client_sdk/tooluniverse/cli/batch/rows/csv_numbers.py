"""Rewrites a number as a spreadsheet saves it (`1,5`, `1,234.5`, `3.0`) in JSON's notation."""

import re

# Either a decimal mark or a thousands separator: `1,234` and `1.234`.
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
# Means the same in every locale, and needs no rewriting. Group 1 is its fraction.
PLAIN_NUMBER = re.compile(r"(?!-?[1-9][0-9]{0,2}\.[0-9]{3}$)-?[0-9]{1,15}(\.[0-9]+)?")
# Thousands are also separated by an apostrophe, a space or a no-break space.
_SEPARATORS = " '\u2019\u00a0\u202f"
_PATTERNS_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"(?P<whole>[+-]?(?:[0-9]*|[1-9][0-9]{{0,2}}([{other}{_SEPARATORS}])[0-9]{{3}}(?:\2[0-9]{{3}})*))"
        rf"(?:[{mark}](?P<fraction>[0-9]+))?(?P<exponent>[eE][+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
# R writes 100000 as `1e+05`. With a fraction (`1.23457E+15`), Excel has usually dropped digits.
_POWER_OF_TEN = re.compile(r"([+-]?[0-9]+)[eE]\+?([0-9]{1,2})")
_ZERO_FRACTION = re.compile(r"([+-]?[0-9]+)\.0+")


def normalize_number(text: str, decimal_mark: str) -> str | None:
    """Returns None if `text` is not a number with this `decimal_mark`."""
    if not (match := _PATTERNS_BY_DECIMAL_MARK[decimal_mark].fullmatch(text)):
        return None
    whole = match["whole"].replace(match[2], "") if match[2] else match["whole"]
    fraction = f".{match['fraction']}" if match["fraction"] else ""
    return f"{whole}{fraction}{match['exponent'] or ''}"


def detect_decimal_mark(text: str) -> str | None:
    """Returns the decimal mark, if `text` is a number with only one of the two."""
    marks = [mark for mark in ".," if normalize_number(text, mark)]
    return marks[0] if len(marks) == 1 else None


def normalize_integer(number: str) -> str:
    """Returns the digits of a whole `number` such as `3.0`, and any other text unchanged."""
    if match := _ZERO_FRACTION.fullmatch(number):
        return match[1]
    if match := _POWER_OF_TEN.fullmatch(number):
        return match[1] + "0" * int(match[2])
    return number
