"""Keeps text from outside as text, wherever it is shown."""


def printable(text: str) -> str:
    """Users' and servers' text, with terminal codes and half surrogates spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
