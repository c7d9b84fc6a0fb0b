"""What clients send to the file and batch routes."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator

from depthbatch.server.batches.reader import ENDPOINTS, as_endpoint
from depthbatch.server.bodies import Metadata

_HOUR, _DAY = 3600, 86400

Id = Annotated[str, Field(max_length=256)]


class Expiry(BaseModel):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=_HOUR, le=30 * _DAY)


class NewFile(BaseModel):
    purpose: Literal["batch"]
    expires_after: Expiry | None = None


class NewBatch(BaseModel):
    input_file_id: Id
    endpoint: str
    completion_window: str
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None

    @property
    def window_seconds(self) -> int:
        return _WINDOWS[self.completion_window]

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str) -> str:
        if (endpoint := as_endpoint(endpoint)) not in ENDPOINTS:
            raise ValueError(f"only {', '.join(ENDPOINTS)} are implemented")
        return endpoint

    @field_validator("completion_window")
    @classmethod
    def _check_window(cls, window: str) -> str:
        if window not in _WINDOWS:
            raise ValueError("it must be 24h, or from 2d to 30d")
        return window


# OpenAI has only the first, but a CPU can need longer.
_WINDOWS = {"24h": _DAY} | {f"{days}d": days * _DAY for days in range(2, 31)}


class BatchQuery(BaseModel):
    after: Id | None = None
    limit: int = Field(20, ge=1, le=100)


class FileQuery(BaseModel):
    after: Id | None = None
    limit: int = Field(10_000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: Id | None = None
