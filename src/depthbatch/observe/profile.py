"""The time and size of one request or the mean of many, and the difference between two."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from depthbatch.core.timings import Timings
from depthbatch.observe.causes import counted
from depthbatch.observe.record import Record

Amounts = dict[str, float]

_OWN = "own_prompt", "own_reply"


@dataclass(frozen=True, slots=True)
class Profile:
    total_ms: float
    causes: Amounts
    reasons: Amounts
    holders: Amounts
    holder_shares: Amounts
    prompt_tokens: float
    cached_tokens: float
    reply_tokens: float  # of one choice, since choices run side by side
    prompt_depth: float
    reply_depth: float
    batch_size: float
    preemptions: float
    drafts_made: float
    drafts_kept: float

    @classmethod
    def of(cls, record: Record) -> "Profile":
        timings = record.timings or Timings()
        return cls(
            record.total_ms,
            record.causes,
            record.reasons,
            dict(record.holders),
            record.holder_shares or _shared(1, record.holders),
            record.prompt_tokens,
            record.cached_tokens,
            record.completion_tokens / max(1, record.choices),
            record.depth,
            timings.mean_depth,
            timings.batch_size.mean,
            timings.preemptions,
            timings.drafts.made,
            timings.drafts.kept,
        )

    @classmethod
    def mean(cls, profiles: Sequence["Profile"]) -> "Profile":
        tokens = [each.reply_tokens for each in profiles]
        return cls(
            fmean(each.total_ms for each in profiles),
            _mean_amounts([each.causes for each in profiles]),
            _mean_amounts([each.reasons for each in profiles]),
            _mean_amounts([each.holders for each in profiles if each.holder_shares]),
            _mean_amounts([each._held_ms() for each in profiles]),
            fmean(each.prompt_tokens for each in profiles),
            fmean(each.cached_tokens for each in profiles),
            fmean(tokens),
            fmean(each.prompt_depth for each in profiles),
            fmean([each.reply_depth for each in profiles], tokens) if any(tokens) else 0,
            fmean(each.batch_size for each in profiles),
            fmean(each.preemptions for each in profiles),
            fmean(each.drafts_made for each in profiles),
            fmean(each.drafts_kept for each in profiles),
        )

    def ms(self, *causes: str) -> float:
        return sum(self.causes.get(name, 0) for name in causes)

    def evidence(self, cause: str, other: "Profile | None" = None) -> str:
        """The figures behind a cause, to end a sentence with."""

        def against(figure: str, digits: int = 0) -> str:
            return f", against {getattr(other, figure):,.{digits}f}" if other else ""

        if cause in ("places", "cache"):
            return self._holders()
        if cause == "own_prompt":
            return f": {counted(self.prompt_tokens, 'token')}{against('prompt_tokens')}"
        if cause == "prefix_cache":
            return f": {counted(self.cached_tokens, 'token')}{against('cached_tokens')}"
        if cause == "own_reply":
            return f": {counted(self.reply_tokens, 'token')}{against('reply_tokens')}"
        if cause == "depth":
            return f": {self.reply_depth:.1f}{against('reply_depth', 1)}"
        if cause == "no_drafts":
            return f": {counted(self.drafts_made, 'draft')}{against('drafts_made')}"
        if cause == "wrong_drafts":
            return f": {counted(self.drafts_kept, 'draft')} kept{against('drafts_kept')}"
        if cause in ("prompts", "neighbours"):
            return f": batches of {self.batch_size:.1f}{against('batch_size', 1)}"
        if cause == "preemption" and round(self.preemptions):
            return f" ({counted(self.preemptions, 'time')})"
        return ""

    def _held_ms(self) -> Amounts:
        """So that in a mean of many requests, a longer wait counts for more."""
        return _shared(self.ms("places", "cache"), self.holder_shares)

    def _holders(self) -> str:
        ranked = Counter(_shared(1, self.holder_shares)).most_common()
        named = [(name, share) for name, share in ranked if share >= 0.05]
        if len(named) == 1 and (seats := round(self.holders.get(named[0][0], 0))):
            return f", held by {counted(seats, f'{named[0][0]} request')}"
        each = [f"{name} requests ({share:.0%})" for name, share in named]
        return f", held by {' and '.join(each)}" if each else ""


def _mean_amounts(amounts: Sequence[Amounts]) -> Amounts:
    totals: Counter[str] = Counter()
    for each in amounts:
        totals.update(each)
    return {name: total / len(amounts) for name, total in totals.items()}


def difference(slow: Profile, fast: Profile) -> Amounts:
    """What `slow` has over `fast`, by cause. Some parts may be negative, and they add up.

    Time is a product of factors such as length and depth, so their logarithms share it out.
    """
    extra = {name: slow.ms(name) - fast.ms(name) for name in {*slow.causes, *fast.causes}}
    own: Counter[str] = Counter()
    for name, growths in _factors(slow, fast).items():
        if growth := _growth(slow.ms(name), fast.ms(name)):
            rest = max(0, growth - sum(growths.values()))
            if name == "own_reply":
                drafts, most = _speculation(slow, fast)
                growths[drafts] = min(rest, most)
                rest -= growths[drafts]
            growths["machine"] = rest
            own.update(_shared(extra.pop(name), growths))
        elif extra.get(name, 0) > 0:  # the other had none of it
            own.update({name: extra.pop(name)})
    # Twice the steps are stretched twice as much by the same neighbours: that is its own doing.
    own_growth = _growth(slow.ms(*_OWN), fast.ms(*_OWN))
    for name in ("prompts", "neighbours", "machine"):
        if own_growth and (growth := _growth(slow.ms(name), fast.ms(name))):
            moved = extra[name] * min(1, own_growth / growth)
            extra[name] -= moved
            own.update(_shared(moved, own))
    return extra | {name: extra.get(name, 0) + ms for name, ms in own.items()}


def _factors(slow: Profile, fast: Profile) -> dict[str, Amounts]:
    def uncached(profile: Profile) -> float:
        return 1 - profile.cached_tokens / max(1, profile.prompt_tokens)

    return {
        "own_prompt": {
            "own_prompt": _growth(slow.prompt_tokens, fast.prompt_tokens),
            "prefix_cache": _growth(uncached(slow), uncached(fast)),
            "depth": _growth(slow.prompt_depth, fast.prompt_depth),
        },
        "own_reply": {
            # The first token comes with the prompt.
            "own_reply": _growth(slow.reply_tokens - 1, fast.reply_tokens - 1),
            "depth": _growth(slow.reply_depth, fast.reply_depth),
        },
    }


def _speculation(slow: Profile, fast: Profile) -> tuple[str, float]:
    """Why `slow` gained less by drafts, and the most growth that this can explain."""

    def steps_left(profile: Profile) -> float:
        # At best a kept draft saves all of a token's steps but one; with one loop, that one too.
        saved = 1 - 1 / profile.reply_depth if profile.reply_depth > 1 else 1
        return max(0.01, 1 - saved * profile.drafts_kept / max(1, profile.reply_tokens))

    drafted_less = slow.drafts_made * fast.reply_tokens < fast.drafts_made * slow.reply_tokens
    crowded_out = drafted_less and slow.batch_size >= fast.batch_size + 1
    growth = _growth(steps_left(slow), steps_left(fast))
    return "no_drafts" if crowded_out else "wrong_drafts", growth


def _shared(ms: float, weights: Mapping[str, float]) -> Amounts:
    return {name: ms * weight / sum(weights.values()) for name, weight in weights.items() if weight}


def _growth(more: float, less: float) -> float:
    return math.log(more / less) if 0 < less < more else 0
