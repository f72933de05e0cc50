"""The one rule for comparing labels, and the one list of words for a missing value."""

import re
import unicodedata
from numbers import Real

import pyarrow as pa
import pyarrow.compute as pc

# What R and pandas write for no value. "None" may well be a treatment.
NO_LABEL = ("NA", "NaN", "nan", "<NA>", "N/A", "#N/A")
# What TCGA and cBioPortal write. Unlike NA, these are never the name of anything.
NO_ANSWER = ("[Not Available]", "[Not Applicable]", "[Not Evaluated]", "[Unknown]", "[Discrepancy]")
# Among numbers, in any letter case.
MISSING_WORDS = ("", "-", ".", "null", "none", *sorted({*map(str.lower, NO_LABEL + NO_ANSWER)}))

_NARROW = {0xA0: " ", 0x3000: " "} | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_FORMULA = r"^'\s*([=+\-@])"  # as results are written, so that a spreadsheet does not run them
_WHOLE = r"^(-?\d+)\.0+$"


def tidy_text(text: pa.Array) -> pa.Array:
    """Text without stray spaces, full-width letters, or the apostrophe in front of a formula."""
    text = pc.utf8_trim_whitespace(text)
    unusual = pc.or_(pc.invert(pc.string_is_ascii(text)), pc.starts_with(text, "'"))
    if not unusual.true_count:
        return text
    usual = pa.array(map(_tidy, text.filter(unusual).to_pylist()), text.type)
    return pc.replace_with_mask(text, unusual.fill_null(False), usual)


def tidy_labels(text: pa.Array) -> pa.Array:
    """Labels as they are compared: tidy, and 7.0 is 7. But 007 is not."""
    return pc.replace_substring_regex(tidy_text(text), _WHOLE, r"\1")


def label_text(label: object) -> str:
    """`tidy_labels` for one label of any type."""
    if isinstance(label, Real) and not isinstance(label, bool) and float(label).is_integer():
        return str(int(label))  # type: ignore[call-overload]
    text = str(label).strip()
    text = text if text.isascii() and not text.startswith("'") else _tidy(text)
    return re.sub(_WHOLE, r"\1", text) if ".0" in text else text


def _tidy(text: str) -> str:
    return re.sub(_FORMULA, r"\1", unicodedata.normalize("NFC", text).translate(_NARROW))
