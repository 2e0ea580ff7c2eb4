"""Wrong input, as an error shows it."""

LONGEST = 120


def quoted(value: object) -> str:
    """Its repr, cut short, since errors are logged and stored."""
    try:
        text = repr(value[:LONGEST] if type(value) is str else value)
    except (ValueError, RecursionError):  # Python will not write thousands of digits
        return f"<an enormous {type(value).__name__}>"
    return text if len(text) <= LONGEST else f"{text[:LONGEST]}..."
