"""Text as people write it, tidied or turned into numbers, with errors that say where."""

import unicodedata
from collections.abc import Callable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError

# These mean "missing" among numbers only. Among labels they are labels.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "-", ".")

DecimalMark = Literal[",", "."] | None

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_COMMAS_GROUP = r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_POINTS_GROUP = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"
_SPACES_GROUP = r"(\d)[ '\x{2019}\x{a0}\x{202f}](\d{3})"
_COMMA_DECIMAL = r"(?i)^[+-]?[\d.]*,\d+(e[+-]?\d+)?$"
_LIMIT_WORD = (
    r"(?:(?:[<≤]=?|below)\s*(?:l?lo[dq]|[lm]?[dq]l|(?:detection )?limit)|bl(?:l?o)?q|blod|b[dq]l)"
)
# <LOD, BLQ, <0.05 or BLQ (<0.05). The one group is the number.
BELOW_LIMIT = (
    rf"(?i)^\s*(?:{_LIMIT_WORD}|(?:{_LIMIT_WORD}[\s(<=]*|[<≤]=?)\s*"
    r"([+-]?[\d., ]*\d(?:e[+-]?\d+)?)\)?)\s*$"
).replace(r"\s*", "[\\s\xa0]*")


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


def without_thousands_marks(ids: pa.Array) -> pa.Array:
    """Ids as they were before a spreadsheet showed 1503 as 1,503 or 1.503."""
    grouped = pc.match_substring_regex(ids, r"^[1-9]\d{0,2}([,. ]\d{3})+$")
    if not grouped.true_count:
        return ids
    return pc.if_else(grouped, pc.replace_substring_regex(ids, r"\D", ""), ids)


def find_decimal_mark(fields: pa.Array, delimiter: str) -> DecimalMark:
    """What these fields of a file show to mark decimals. The other mark then groups thousands."""
    fields = _tidy(fields)
    commas, grouped = _matches(fields, _COMMA_DECIMAL), _matches(fields, _COMMAS_GROUP)
    points = _matches(fields, f"{_NUMBER}|{_COMMAS_GROUP}") & _contains(fields, ".")
    surely_commas = (commas & ~grouped).any()
    if (points & ~_matches(fields, _POINTS_GROUP)).any() or (grouped & ~commas).any():
        return None if surely_commas else "."
    # A few commas among many points are rather lists, such as the answers 1,2.
    return "," if commas.sum() > points.sum() and (surely_commas or delimiter == ";") else None


def written_plainly(text: pa.Array, mark: DecimalMark) -> pa.Array:
    """Numbers with a decimal point, and no marks for thousands."""
    grouped = pc.match_substring_regex(text, _POINTS_GROUP if mark == "," else _COMMAS_GROUP)
    text = pc.if_else(grouped, pc.replace_substring(text, "." if mark == "," else ",", ""), text)
    return pc.replace_substring(text, ",", ".") if mark == "," else text


def parse_numbers(
    values: pa.Array, place: Callable[[int], str], mark: DecimalMark = None
) -> np.ndarray:
    """The values as floats, with NaN where one is missing. Stored float32 stays float32.

    `place` words a position for an error. Unless the file's decimal `mark` is known, the values
    themselves must show whether a comma marks decimals or thousands.
    """
    numbers = None
    if mark != ",":
        numbers = _plain_numbers(values)
    elif not _contains(values, ".").any():
        numbers = _plain_numbers(pc.replace_substring(values, ",", "."))
    if numbers is None:
        numbers = _parse_written(values.cast(pa.large_string()), place, mark)
    return numbers.to_numpy(zero_copy_only=False)


def parse_censored(
    values: pa.Array, place: Callable[[int], str], mark: DecimalMark
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, with -inf for those below a limit; and those limits, with -inf if unstated."""
    below = np.zeros(len(values), bool)
    if _plain_numbers(values) is None:
        below = _matches(values, BELOW_LIMIT)
        bare = pc.replace_substring_regex(values.filter(below), BELOW_LIMIT, r"\1")
        values = pc.replace_with_mask(values, below, pc.if_else(pc.equal(bare, ""), None, bare))
    numbers = parse_numbers(values, place, mark)
    return np.where(below, -np.inf, numbers), np.where(below, np.fmax(numbers, -np.inf), np.nan)


def judge_numbers(values: pa.Array, or_limits: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """For each value, whether it is written like a number, and whether it is there at all."""
    if (numbers := _plain_numbers(values)) is not None:
        present = ~np.isnan(numbers.to_numpy(zero_copy_only=False))
        return present, present
    text = _tidy(values)
    numeric = _matches(text, f"{_NUMBER}|{_COMMAS_GROUP}|{_POINTS_GROUP}|{_COMMA_DECIMAL}")
    if or_limits:
        numeric = numeric | _matches(text, BELOW_LIMIT)
    return numeric, text.is_valid().to_numpy(zero_copy_only=False)


def _plain_numbers(values: pa.Array) -> pa.Array | None:
    """Numbers as programs write them, R's NA included; None if any value is something else."""
    if values.type in (pa.float32(), pa.float64()):
        return values
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        missing = pc.equal(values, "NA")
        values = pc.if_else(missing, None, values) if missing.true_count else values
    try:
        values[:1000].cast(pa.float64(), safe=False)  # failing takes longer than succeeding
        return values.cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _parse_written(written: pa.Array, place: Callable[[int], str], mark: DecimalMark) -> pa.Array:
    def refuse(wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            position = int(wrong.argmax())
            raise InputError(f"{place(position)}: {written[position].as_py()!r} {problem}.")

    text = _tidy(written)
    if mark == "," or _contains(text, ",").any():
        mark = mark or find_decimal_mark(text, "")
        commas, grouped = _matches(text, _COMMA_DECIMAL), _matches(text, _COMMAS_GROUP)
        if mark == ",":
            points = _matches(text, _NUMBER) & _contains(text, ".") & ~_matches(text, _POINTS_GROUP)
            refuse(points, "has a decimal point, but other numbers have decimal commas")
        else:
            refuse(commas & ~grouped, "has a decimal comma, but other numbers have decimal points")
        if mark is None:
            refuse(commas, "could have a decimal comma or a thousands mark. Save it without")
        text = written_plainly(text, mark)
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
