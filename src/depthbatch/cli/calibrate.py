"""`depthbatch calibrate`."""


def calibrate() -> None:
    raise NotImplementedError
