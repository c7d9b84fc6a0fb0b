"""`depthbatch run-batch`."""


def run_batch() -> None:
    raise NotImplementedError
