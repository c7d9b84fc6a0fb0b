"""An exchange that has ended becomes a record."""

import re
import time
from collections import Counter

from starlette.exceptions import HTTPException

from depthbatch.core.errors import EngineError, RequestError
from depthbatch.core.protocol import Gaps
from depthbatch.core.timings import Explanation, Timings, milliseconds
from depthbatch.core.workloads import Workload
from depthbatch.frontend.choice import joint_timings
from depthbatch.observe.attainment import judge_first_token, judge_gaps
from depthbatch.observe.record import Attainment, Record, Status, Texts
from depthbatch.server.exchange import CANCELLED, Exchange
from depthbatch.server.wire import describe_error

MAX_TEXT = 32_768  # characters of the request, and of its answers together
_MAX_ERROR = 300
_QUICK_CLIENT_MS = 50  # on a busy machine, any exchange with a socket may take this long
# An error may quote the request. An apostrophe opens no quotation.
_QUOTATION = re.compile(r"""(?<!\w)(['"])((?:\\.|[^\\])*?)(\1(?!\w)|\\?$)""", re.DOTALL)


def make_record(
    exchange: Exchange, model: str, with_text: bool, workload: Workload | None = None
) -> Record:
    """`model` stands for a request that was refused before one was chosen."""
    now, choices = time.monotonic(), exchange.choices
    ended = exchange.ended or now
    encoded = exchange.encoded
    ends = [encoded.finished] if encoded else [choice.finished for choice in choices]
    finished = list(filter(None, ends))
    total_ms = milliseconds(ended - exchange.began)
    timings, causes = None, {}
    slowest = max(finished, key=lambda each: each.timings.total_ms, default=None)
    explanation = slowest.explanation if slowest else Explanation()
    if slowest and len(finished) == len(ends):
        timings = exchange.timings or (
            encoded.timings(ended - exchange.began)
            if encoded
            else joint_timings(choices, exchange.began, ended)
        )
        total_ms = max(total_ms, timings.total_ms)
        causes = _with_outside(explanation.causes, total_ms, milliseconds(exchange.client_seconds))
    status, http_status, error = _outcome(exchange)
    if error:
        error = _whole_characters(error[:_MAX_ERROR])
        if not with_text:
            error = _QUOTATION.sub(lambda q: q[0] if q[2] == exchange.workload else "'...'", error)
    depth = choices[0].request.depth if choices else 0
    lowered = min((each.lowered_depth for each in finished if each.lowered_depth), default=None)
    return Record(
        id=exchange.id,
        time=exchange.arrived,
        route=exchange.route,
        model=_whole_characters(exchange.model or model),
        key=exchange.caller.name,
        workload=exchange.workload,
        status=status,
        http_status=http_status,
        error=error,
        error_code=exchange.error.code if isinstance(exchange.error, RequestError) else None,
        streamed=exchange.streamed,
        prompts=exchange.prompt_count,
        choices=len(choices),
        prompt_tokens=exchange.prompt_tokens,
        cached_tokens=sum(prompt[0].cached_tokens for prompt in exchange.prompts),
        completion_tokens=sum(choice.token_count for choice in choices),
        max_tokens=max((choice.request.max_tokens for choice in choices), default=0),
        finish_reasons=dict(
            Counter("stop" if c.stopped else c.finished.reason for c in choices if c.finished)
        ),
        depth=lowered or depth,
        requested_depth=depth if lowered else None,
        exit_threshold=slowest.exit_threshold if slowest else None,
        total_ms=total_ms,
        causes=causes,
        reasons=explanation.reasons,
        holders=explanation.holders,
        holder_shares=explanation.holder_shares,
        targets=_targets(exchange, status, timings, workload) if timings and workload else {},
        timings=timings,
        text=_texts(exchange) if with_text else None,
    )


def _targets(
    exchange: Exchange, status: Status, timings: Timings, workload: Workload
) -> dict[str, Attainment]:
    if not exchange.choices:  # an encoder's request has no first token and no gaps
        return {}
    targets, finished = {}, [choice.finished for choice in exchange.choices if choice.finished]
    came = status == "ok" or any(choice.token_count for choice in exchange.choices)
    # One that its caller gave up in time, with no token yet, has neither met nor missed it.
    if (target := workload.target_ttft_ms) and (
        came or status == "timeout" or timings.ttft_ms > target
    ):
        engine = min(finished, key=lambda each: each.timings.ttft_ms).delays.first_token
        causes = _with_outside(engine, timings.ttft_ms, milliseconds(exchange.client_seconds))
        targets["ttft"] = judge_first_token(target, timings.ttft_ms, came, causes)
    gaps = [each.gaps for each in finished if each.gaps]
    count = sum(max(0, choice.token_count - 1) for choice in exchange.choices)
    if (target := workload.target_gap_ms) and gaps and count:
        joint = Gaps(max(each.longest_ms for each in gaps), sum(each.late for each in gaps))
        in_late_gaps = Counter[str]()
        for each in finished:
            in_late_gaps.update(each.delays.late_gaps)
        targets["gap"] = judge_gaps(target, joint, count, in_late_gaps)
    return targets


def _with_outside(engine: dict[str, float], total_ms: float, client_ms: float) -> dict[str, float]:
    """The engine never waits for a client, so only the time outside it can be the client's."""
    outside = max(0, total_ms - sum(engine.values()))
    client = min(outside, client_ms) if client_ms > _QUICK_CLIENT_MS else 0
    causes = engine | {"server": round(outside - client, 3), "client": round(client, 3)}
    return {name: ms for name, ms in causes.items() if ms}


def _outcome(exchange: Exchange) -> tuple[Status, int | None, str | None]:
    if exchange.error is None:
        return ("ok", 200, None) if exchange.timings else ("aborted", None, None)
    if not isinstance(exchange.error, RequestError | EngineError | HTTPException):
        return "failed", 500, "internal error; the server's log has the cause"
    body, http_status = describe_error(exchange.error)
    status: Status = "refused" if http_status < 500 else "failed"
    if body["error"]["code"] == "queue_timeout":
        status = "timeout"
    elif body["error"]["code"] == CANCELLED:
        status = "aborted"
    return status, http_status, body["error"]["message"]


def _texts(exchange: Exchange) -> Texts:
    request = exchange.body_for_log(4 * MAX_TEXT + 1)
    answers = [choice.text for choice in exchange.choices]
    each = MAX_TEXT // max(1, len(answers))
    cut = len(request) > MAX_TEXT or any(len(answer) > each for answer in answers)
    return Texts(request[:MAX_TEXT], [answer[:each] for answer in answers], cut)


def _whole_characters(text: str) -> str:
    """Many readers of JSON refuse half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()
