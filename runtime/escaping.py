"""Escaping of untrusted text for logs, headers, PostgreSQL and terminals."""


def escape_unprintable(text: str | bytes, max_length: int | None = None) -> str:
    """Escape NUL, control characters, lone surrogates and invalid UTF-8, and truncate to `max_length` characters."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    text = text[:max_length]
    if text.isprintable():
        return text
    escaped = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    return escaped[:max_length]
