"""Who is calling, and which workloads they may use."""

import hashlib
import hmac
from dataclasses import dataclass, field

from depthbatch.core.config import OPERATOR, ConfigFile, Key, Limits
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.requests import find_workload
from depthbatch.core.workloads import Workloads


@dataclass(frozen=True)
class Caller:
    name: str = ""  # of its key; empty if the server has none
    workloads: tuple[str, ...] = ()  # what it may use, its default first; none means all
    limits: Limits = field(default_factory=Limits)
    is_admin: bool = False

    @property
    def view(self) -> str:
        """The key whose requests it may see, or empty for all."""
        return "" if self.is_admin or self.name == OPERATOR else self.name

    def may_cancel(self, owner: str) -> bool:
        return self.is_admin or owner == self.name


def may_see(view: str, owner: str) -> bool:
    return view in ("", owner)


class Access:
    def __init__(self, config: ConfigFile, api_key: str | None) -> None:
        self.load(config, api_key)

    @property
    def has_keys(self) -> bool:
        return bool(self._callers)

    @property
    def callers(self) -> list[Caller]:
        return list(self._callers.values())

    def load(self, config: ConfigFile, api_key: str | None) -> None:
        """Changes nothing if it fails."""
        keys = {**config.keys, **({OPERATOR: Key(api_key)} if api_key else {})}
        callers: dict[bytes, Caller] = {}
        for name, key in keys.items():
            digest = _digest(key.secret.strip().encode(errors="surrogateescape"))
            if digest in callers:
                raise ConfigError(
                    f"the keys {callers[digest].name} and {name} have the same secret"
                )
            callers[digest] = Caller(name, key.workloads, key.limits, key.is_admin)
        self._callers = callers
        self.workloads: Workloads = config.workloads
        self.default_workload = config.default_workload

    def identify(self, authorization: str) -> Caller | None:
        if not self._callers:
            return Caller()
        scheme, _, secret = authorization.partition(" ")
        given, found = _digest(secret.strip().encode("latin-1")), None
        for digest, caller in self._callers.items():
            if hmac.compare_digest(given, digest) and scheme.lower() == "bearer":
                found = caller
        return found

    def choose_workload(self, caller: Caller, requested: object) -> str:
        if requested is None:
            return caller.workloads[0] if caller.workloads else self.default_workload
        find_workload(requested, self.workloads)
        if caller.workloads and requested not in caller.workloads:
            message = f"this key may not use {requested!r}; allowed: {', '.join(caller.workloads)}"
            raise RequestError(message, "workload", "workload_not_allowed", 403)
        return str(requested)


def _digest(secret: bytes) -> bytes:
    """Of one length, so that a comparison's time gives nothing away."""
    return hashlib.sha256(secret).digest()
