"""Errors whose message is written for the user."""


class ConfigError(ValueError):
    """A checkpoint or an option that we cannot serve."""


class RequestError(ValueError):
    """A request that is refused before it is queued."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str | None = None,
        status: int = 400,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status
        self.retry_after = retry_after  # seconds


class EngineError(RuntimeError):
    """A request that was accepted, and that the engine could not finish."""

    retry_after = 5  # seconds. A client's own pauses are over before an engine is back.
