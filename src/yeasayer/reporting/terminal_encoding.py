"""Print to a terminal whose encoding lacks some characters."""

import codecs

ERROR_HANDLER = "yeasayer.transliterate"
_ASCII_FORMS = {
    **dict.fromkeys("−–—─·", "-"),
    **dict.fromkeys("‘’′", "'"),
    **dict.fromkeys("“”", '"'),
    **{"…": "...", "≤": "<=", "≥": ">=", "Δ": "delta ", "μ": "mu"},
    **{"\N{GREEK SMALL LETTER ALPHA}": "alpha", "\N{GREEK SMALL LETTER RHO}": "rho"},
}


def make_encodable(text: str, encoding: str) -> str:
    """Return `text` with each character that `encoding` lacks transliterated or escaped."""
    return text.encode(encoding, ERROR_HANDLER).decode(encoding)


def _transliterate_character(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    character = error.object[error.start]
    return _ASCII_FORMS.get(character) or ascii(character)[1:-1], error.start + 1


codecs.register_error(ERROR_HANDLER, _transliterate_character)
