"""What a step costs on this machine, in the form that the simulation reads."""

import math
from typing import NamedTuple

from depthbatch.core.arrays import Floats

STAGES = ("prelude", "core", "coda", "head")
PRELUDE, CORE, CODA, HEAD = range(len(STAGES))
SERVER_COSTS = ("host", "sending", "transit")


class Costs(NamedTuple):
    """In seconds. A row's context is its position: the number of keys that it looks back on."""

    by_rows: Floats  # [stage, rows], with no context
    decode_context: Floats  # [stage]: for each token of context of a generated token
    prompt_context: Floats  # likewise for a prompt's rows, which share their reads
    host: float  # scheduling and bookkeeping, once a step
    sending: float = 0.0  # a token
    transit: float = 0.0  # of a request from the client to the engine, and of a token back

    def served(self, slowdown: float, step: float, token: float) -> "Costs":
        """The bare stages' costs, with what a server adds."""
        slopes = slowdown * self.decode_context, slowdown * self.prompt_context
        return Costs(slowdown * self.by_rows, *slopes, step, token, self.transit)

    def alone(self, start: int, prompt: int, output: int, depth: int, mean_depth: float) -> float:
        """A request's time on an idle engine, if the cache holds its prompt up to `start`."""
        most_rows = self.by_rows.shape[1] - 1
        whole, rest = divmod(prompt - start, most_rows)
        full, part, one = (self.by_rows[:, rows].tolist() for rows in (most_rows, rest, 1))
        prompt_context = (prompt - start) * (start + prompt - 1) / 2
        decode_context = (output - 1) * (2 * prompt + output - 2) / 2
        stream_depth = (mean_depth * output - depth) / max(1, output - 1)
        seconds = self.transit + output * (one[HEAD] + self.sending)
        seconds += self.host * math.ceil((prompt - start) / most_rows) * depth
        seconds += self.host * (output - 1) * stream_depth
        for stage in (PRELUDE, CORE, CODA):
            reading = whole * full[stage] + part[stage]
            reading += prompt_context * self.prompt_context[stage]
            writing = (output - 1) * one[stage] + decode_context * self.decode_context[stage]
            seconds += (
                reading * depth + writing * stream_depth if stage == CORE else reading + writing
            )
        return float(seconds)
