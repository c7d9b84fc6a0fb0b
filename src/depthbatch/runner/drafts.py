"""Tokens that start before the one ahead of them is known.

A request's tokens in flight form a *chain*. The first is known, and each later one is a draft:
what the one ahead would give if it stopped now, or what followed the same words earlier in the
text. Every token of a chain is sampled in every step, with the noise of its position. A draft that
disagrees is dropped with all behind it, so what is left at the end is the undrafted answer.
"""

import numpy as np

from depthbatch.arrays import NO_INTS, Flags, Ints
from depthbatch.kernels.sampling import FAILED
from depthbatch.runner.flight import Flight, Progress
from depthbatch.steps import Drafting, Layout

# The longer the text that matches, the more of what followed it is worth trying.
_DRAFTS_BY_MATCH = {3: 2, 5: 4, 8: 7}


class Chains:
    def __init__(self, layout: Layout, progress: Progress, tokens: Ints) -> None:
        self._progress, self._tokens = progress, tokens
        self._drafted = np.zeros(layout.seats, np.int64)  # known and drafted tokens, by seat
        self._steady_since = np.zeros(layout.places, np.int64)  # the loop of a place's last draft
        self.active = np.zeros(layout.seats, np.bool_)  # whose chains are read in this step
        self._chained = np.zeros(layout.seats, np.bool_)  # or were in the last that they ran in
        self._begin_report()

    def seat(self, seat: int) -> None:
        self._drafted[seat] = 0

    @property
    def may_hold_drafts(self) -> bool:
        return bool(self._chained.any())

    def repeats_itself(self, seat: int) -> bool:
        """Whether the known text ends as it did once before, so that a lookup may draft."""
        tokens = self._tokens[seat, : self._progress.length[seat]]
        ending = tokens[-min(_DRAFTS_BY_MATCH) :].tobytes()
        return tokens.tobytes().rfind(ending, 0, -tokens.itemsize) >= 0

    def leave(self, seats: list[int]) -> None:
        self._chained[seats] = False

    def begin(self, flight: Flight, seats: Ints, lengths: Ints) -> tuple[Flight, Ints]:
        """Cut these seats' chains to the lengths granted, and say how many tokens each starts."""
        self._begin_report()
        at, drafted = self._progress, self._drafted
        known = at.length[seats]
        ends = np.minimum(known - 1 + lengths, at.limit[seats] - 1)
        drafted[seats] = drafted[seats].clip(known, ends)
        self.active[:] = False
        self.active[seats] = self._chained[seats] = lengths > 1
        for seat, end in zip(seats.tolist(), ends.tolist(), strict=True):
            if at.full_depth[seat] == 1 and self.active[seat]:
                self.active[seat] = self._look_up(seat, end)
        if (at.cursor[seats] > ends).any():
            at.cursor[seats] = np.minimum(at.cursor[seats], ends)
            flight = self._drop_past_cursors(flight)
        self._counts[0, seats] = drafted[seats] - np.maximum(at.cursor[seats], known)
        return flight, drafted[seats] - at.cursor[seats]

    def settle(self, rows: Flight, tokens: Ints, ends: Flags) -> tuple[Flags, Flight]:
        """Take in the rows' tokens. Says which of them are final, and which rows go on."""
        final, at, drafted = np.zeros(len(rows), np.bool_), self._progress, self._drafted
        last_seat, confirmed, broken = -1, True, False
        columns = rows.seats, rows.positions + 1, rows.places, rows.loops, rows.depths, tokens, ends
        for row, values in enumerate(np.array(columns).T.tolist()):
            seat, position, place, loops, depth, token, is_end = values
            if seat != last_seat:
                last_seat, confirmed, broken = seat, True, False
            if broken:
                continue
            holds = position < drafted[seat] and self._tokens[seat, position] == token
            if not holds or loops == 1:
                self._steady_since[place] = loops
            confirmed = confirmed and loops == depth
            if confirmed:
                final[row] = True
                self._counts[1, seat] += holds and position < at.cursor[seat]
                self._steady_loops += min(int(self._steady_since[place]), loops)
            if not holds or (confirmed and is_end):
                broken = True
                self._tokens[seat, position] = max(token, 0)
                drafted[seat] = position + (token != FAILED)
                at.cursor[seat] = position
        self._final += int(final.sum())
        return final, self._drop_past_cursors(rows[~final])

    def report(self) -> Drafting:
        seats, positions = np.concatenate(self._dropped, axis=1)
        return Drafting(self._counts, seats, positions, self._final, self._steady_loops)

    def _begin_report(self) -> None:
        self._counts = np.zeros((2, len(self._drafted)), np.int64)
        self._dropped = [np.array([NO_INTS, NO_INTS], np.int64)]
        self._final = self._steady_loops = 0

    def _drop_past_cursors(self, flight: Flight) -> Flight:
        dropped = flight.positions >= self._progress.cursor[flight.seats]
        if not dropped.any():
            return flight
        self._dropped.append(np.array([flight.seats[dropped], flight.positions[dropped]]))
        return flight[~dropped]

    def _look_up(self, seat: int, end: int) -> bool:
        """Draft what last followed the text's final tokens, and say whether anything did."""
        tokens, length = self._tokens[seat], int(self._progress.length[seat])
        text, size = tokens[:length].tobytes(), tokens.itemsize
        source = count = 0
        for match, most in _DRAFTS_BY_MATCH.items():
            found = text.rfind(text[-match * size :], 0, -size)
            if found < 0 or found % size:
                break
            source, count = found // size + match, min(most, end - length)
        for index in range(count):  # one by one, since a repeating text copies its own drafts
            tokens[length + index] = tokens[source + index]
        self._drafted[seat] = length + count
        return count > 0
