"""Where the messages of a command or a replica go."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("depthbatch").setLevel(logging.INFO)
