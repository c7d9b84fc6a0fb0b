"""What each key has open and has used. With replicas it is the front's, and so covers them all."""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from fastapi import APIRouter, Request, Response

from depthbatch.core.errors import RequestError
from depthbatch.observe.record import Record
from depthbatch.server.access import Access, Caller, may_see
from depthbatch.server.exchange import CANCELLED, Exchange
from depthbatch.server.limits import RATE_LIMITED, Limiter
from depthbatch.server.wire import Json, JsonResponse

_LISTED = 100  # of one key's open requests, the oldest


@dataclass
class Account:
    limiter: Limiter = field(default_factory=Limiter)
    statuses: Counter[str] = field(default_factory=Counter)
    rate_limited: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class Accounts:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._by_key: defaultdict[str, Account] = defaultdict(Account)

    def limiter(self, caller: Caller) -> Limiter:
        return self._by_key[caller.name].limiter

    def add(self, exchange: Exchange, record: Record) -> None:
        account = self._by_key[record.key]
        prompt_tokens = record.prompt_tokens if record.has_run else 0
        account.limiter.settle(exchange, prompt_tokens + record.completion_tokens)
        account.statuses[record.status] += 1
        account.rate_limited += record.error_code == RATE_LIMITED
        account.prompt_tokens += prompt_tokens
        account.cached_tokens += record.cached_tokens
        account.completion_tokens += record.completion_tokens

    def seen_by(self, viewer: Caller) -> dict[Caller, Account]:
        keys = self._access.callers or [Caller()]
        return {key: self._by_key[key.name] for key in keys if may_see(viewer.view, key.name)}

    def cancel(self, caller: Caller, request_id: str, key: str | None) -> None:
        """Callers choose ids, so several requests may have this one. `key` says whose is meant."""
        found = [
            exchange
            for name, account in self._by_key.items()
            if caller.may_cancel(name) and key in (None, name)
            for exchange in account.limiter.open
            if request_id in (exchange.id, exchange.reply_id)
        ]
        if not found:
            message = f"no request {request_id[:160]!r} that this key may cancel is open"
            raise RequestError(message, "id", "request_not_found", 404)
        if len(owners := sorted({exchange.caller.name for exchange in found})) > 1:
            message = f"the keys {', '.join(owners)} each have an open request with this id"
            raise RequestError(f"{message}: add ?key=NAME", "key", status=409)
        for exchange in found:
            by = "its own key" if exchange.caller.name == caller.name else "an admin key"
            exchange.cancel(RequestError(f"{by} cancelled this request", None, CANCELLED, 499))


def account_routes(accounts: Accounts) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.get("/keys")
    async def keys(request: Request) -> Response:
        viewer: Caller = request.state.caller
        data = [_describe(*each, viewer) for each in accounts.seen_by(viewer).items()]
        return JsonResponse({"object": "list", "data": data})

    @routes.post("/requests/{id}/cancel")
    async def cancel(request: Request, id: str, key: str | None = None) -> Response:
        accounts.cancel(request.state.caller, id, key)
        return JsonResponse({"id": id, "cancelled": True})

    return routes


def _describe(key: Caller, account: Account, viewer: Caller) -> Json:
    counts = "prompt_tokens", "cached_tokens", "completion_tokens"
    oldest = sorted(account.limiter.open, key=lambda exchange: exchange.began)[:_LISTED]
    return {
        "name": key.name,
        "admin": key.is_admin,
        "limits": dataclasses.asdict(key.limits),
        "usage": {"requests": account.statuses.total(), "rate_limited": account.rate_limited}
        | {name: getattr(account, name) for name in counts},
        "open": len(account.limiter.open),
        "open_requests": [
            {"id": each.id, "route": each.route, "time": each.arrived} for each in oldest
        ],
        "may_cancel": viewer.may_cancel(key.name),
    }
