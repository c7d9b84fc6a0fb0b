"""`depthbatch explain`."""


def explain() -> None:
    raise NotImplementedError
