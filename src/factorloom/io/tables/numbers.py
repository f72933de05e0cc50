"""Text as people write it, tidied or turned into numbers, with errors that say where."""

import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError

# These mean "missing" among numbers only. Among labels they are labels.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "-", ".")

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_COMMAS_GROUP = r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_POINTS_GROUP = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"
_SPACES_GROUP = r"(\d)[ '\x{2019}\x{a0}\x{202f}](\d{3})"
_COMMA_DECIMAL = r"(?i)^[+-]?[\d.]*,\d+(e[+-]?\d+)?$"


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def tidy_text(text: pa.Array) -> pa.Array:
    """Text without stray spaces, and with one spelling for characters that look the same."""
    text = pc.utf8_trim_whitespace(text)
    unusual = pc.invert(pc.string_is_ascii(text)).fill_null(False)
    if not pc.any(unusual).as_py():
        return text
    usual = [
        unicodedata.normalize("NFC", t).replace("\xa0", " ")
        for t in text.filter(unusual).to_pylist()
    ]
    return pc.replace_with_mask(text, unusual, pa.array(usual, text.type))


def parse_numbers(
    values: pa.Array, place: Callable[[int], str], *, semicolons: bool = False
) -> np.ndarray:
    """The values as floats, with NaN where one is missing. Stored float32 stays float32.

    `place` words a position for an error. Whether a comma marks decimals or thousands is decided
    from all the values; where they leave it open, it marks decimals in a file with `semicolons`.
    """
    if values.type not in (pa.float32(), pa.float64()):
        try:
            values = values.cast(pa.float64(), safe=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            values = _parse_written(values.cast(pa.large_string()), place, semicolons)
    return values.to_numpy(zero_copy_only=False)


def judge_numbers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """For each text, whether it is written like a number, and whether it is there at all."""
    try:
        present = ~np.isnan(text.cast(pa.float64()).to_numpy(zero_copy_only=False))
        return present, present
    except pa.ArrowInvalid:
        text = _tidy(text)
        numeric = _matches(text, f"{_NUMBER}|{_COMMAS_GROUP}|{_COMMA_DECIMAL}")
        return numeric, text.is_valid().to_numpy(zero_copy_only=False)


def _parse_written(written: pa.Array, place: Callable[[int], str], semicolons: bool) -> pa.Array:
    def refuse(wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            position = int(wrong.argmax())
            raise InputError(f"{place(position)}: {written[position].as_py()!r} {problem}.")

    text = _tidy(written)
    commas = _contains(text, ",")
    if commas.any():
        grouped, points = _matches(text, _COMMAS_GROUP), _contains(text, ".")
        decimal = _matches(text, _COMMA_DECIMAL)
        decimal_points = points & ~_matches(text, _POINTS_GROUP)
        thousands = (grouped & ~decimal).any() or decimal_points.any()
        if (decimal & ~grouped).any() or (semicolons and not thousands):
            if decimal_points.any():
                refuse(commas, "has a decimal comma, but other numbers have decimal points")
            text = pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
        else:
            refuse(commas & ~grouped, "is not a number")
            if not thousands:
                refuse(commas, "could have a decimal comma or a thousands mark. Save it without")
            text = pc.replace_substring(text, ",", "")
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        present = text.is_valid().to_numpy(zero_copy_only=False)
        refuse(present & ~_matches(text, _NUMBER), "is not a number")
        raise


def _tidy(text: pa.Array) -> pa.Array:
    text = pc.replace_substring(pc.utf8_trim_whitespace(text), "\N{MINUS SIGN}", "-")
    if pc.any(pc.match_substring_regex(text, _SPACES_GROUP)).as_py():
        for _ in range(2):  # neighbouring groups overlap
            text = pc.replace_substring_regex(text, _SPACES_GROUP, r"\1\2")
    missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING_WORDS, text.type))
    return pc.if_else(missing, None, text)


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _contains(text: pa.Array, mark: str) -> np.ndarray:
    return pc.match_substring(text, mark).fill_null(False).to_numpy(zero_copy_only=False)
