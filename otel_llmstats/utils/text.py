"""Makes names from the application safe to export and to print."""

import enum

MAX_NAME_LENGTH = 256


def sanitize_text(value: object, max_length: int = MAX_NAME_LENGTH) -> str:
    """Returns a plain `str` of at most `max_length` characters that can be encoded as UTF-8.

    One surrogate or one huge value would otherwise fail every export that contains it.
    """
    try:
        text = str(value.value if isinstance(value, enum.Enum) else value)[:max_length]
    except Exception:
        return type(value).__name__
    return text if text.isascii() else text.encode(errors="replace").decode()


def escape_control_characters(value: object) -> str:
    """Prevents a name from forging a line of output or controlling a terminal."""
    if (text := str(value)).isprintable():
        return text
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )
