"""`depthbatch plan`."""


def plan() -> None:
    raise NotImplementedError
