"""Where messages go, and how text from outside is shown in them."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("depthbatch").setLevel(logging.INFO)


def printable(text: str) -> str:
    """Users' and servers' text, with terminal codes and half surrogates spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
