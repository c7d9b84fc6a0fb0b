"""Explanations, drawn for a terminal."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from depthbatch.core.logs import printable
from depthbatch.observe.causes import counted, duration
from depthbatch.observe.explanations import Json
from depthbatch.observe.moments import local

_PARTS = "window", "queue", "prefill", "decode", "paused", "other"
_LEAST_SHARE = 0.005  # a smaller row of a comparison is only in the JSON
_OWN_DOING = "A longer or deeper reply meets its neighbours for longer, which counts as its own."


def print_one(explanation: Json) -> None:
    record, timings = explanation["record"], explanation["record"]["timings"]
    if state := explanation.get("open"):
        _say(f"{state} This is another use of its id:")
    _say(_heading(record), "bold")
    if timings:
        batch = timings["batch_size"]
        size = (
            f"({record['cached_tokens']:,} cached), {record['completion_tokens']:,} out at depth"
            f" {timings['mean_depth']:.1f}"
        )
        if record["prompts"] and not record["choices"]:
            size = counted(record["prompts"], "text")
        _say(
            f"{counted(record['prompt_tokens'], 'token')} in {size},"
            f" in batches of {batch['mean']:.1f} (at most {batch['max']})"
        )
        parts = [f"{part} {duration(ms)}" for part in _PARTS if (ms := timings[f"{part}_ms"])]
        first = f"; first token at {duration(timings['ttft_ms'])}"
        _say(", ".join(parts) + first * (record["completion_tokens"] > 0))
        total = record["total_ms"] or 1
        table = _table(["", "Time", "Share", ""])
        for row in explanation["waterfall"]:
            share = row["ms"] / total
            bar = _bar(row, row["start_ms"] / total, share)
            table.add_row(_label(row), duration(row["ms"]), f"{share:.0%}", bar)
        _show(table)
    _print_verdict(explanation["verdict"])
    for target in explanation.get("targets", ()):  # an older server sends none
        _print_verdict(target)
    if explanation["earlier"]:
        _say("")
        _say("This id was used before:")
    for use in explanation["earlier"]:
        _say(f"  {use['name']}  {local(use['time'])}  {use['status']}  {duration(use['total_ms'])}")


def print_two(explanation: Json) -> None:
    for letter, request in zip("AB", explanation["requests"], strict=True):
        _say(f"{letter}: {_heading(request['record'])}", "bold")
    table = _table(["", "A", "B", "Effect on B"])
    total = max(request["record"]["total_ms"] for request in explanation["requests"])
    for row in explanation["causes"]:
        if max(*row["ms"], abs(row["difference_ms"])) < _LEAST_SHARE * total:
            continue
        change = "+" * (row["difference_ms"] > 0) + _time(row["difference_ms"])
        table.add_row(_label(row), *map(_time, row["ms"]), change)
    table.add_section()
    for name, values in explanation["differences"].items():
        table.add_row(*(_text("-" if each is None else str(each)) for each in (name, *values)))
    _show(table, _OWN_DOING)
    _print_verdict(explanation["verdict"])


def print_many(explanation: Json) -> None:
    since = local(explanation["since"]) if explanation["since"] else "the start of the log"
    _say(f"From {since} to {local(explanation['until'])}")
    if not explanation["workloads"]:
        _say("No request arrived in this time.")
    has_several = len({each.get("model") for each in explanation["workloads"]}) > 1
    for each in explanation["workloads"]:
        counts = ", ".join(f"{count:,} {status}" for status, count in each["statuses"].items())
        _say("")
        model = f" on {each['model']}" if has_several else ""
        _say(f"{each['workload'] or '(no workload)'}{model}: {counts}", "bold")
        if errors := each.get("errors"):  # an older server sends none
            _say("Not ok: " + ", ".join(f"{count:,} {reason}" for reason, count in errors.items()))
        for title, name in (("Total", "total_ms"), ("First token", "ttft_ms")):
            if each[name]:
                _say(f"{title}: " + ", ".join(f"{p} {duration(v)}" for p, v in each[name].items()))
        for target in each.get("targets", ()):
            _say(target["sentence"])
        if each["tail"]:
            _print_tail(each)
        if each["slowest"]:
            _say(f"Slowest: {' '.join(each['slowest'])}")


def _print_tail(workload: Json) -> None:
    table = _table(["", "Faster half", "Tail", "To blame", "Share", ""])
    total = sum(row["tail_ms"] for row in workload["tail"])
    for row in workload["tail"]:
        times = row["usual_ms"], row["tail_ms"], row["blamed_ms"]
        if max(times) >= _LEAST_SHARE * total:
            bar = _bar(row, 0, row["share"], width=12)
            table.add_row(_label(row), *map(_time, times), f"{row['share']:.0%}", bar)
    _show(table, _OWN_DOING)
    groups = (f"{name} {share:.0%}" for name, share in workload["groups"].items())
    _say(f"In sum: {', '.join(groups)}")
    _print_verdict(workload["verdict"])


def _heading(record: Json) -> str:
    facts = (
        record["id"],
        local(record["time"]),
        record["model"],
        record["workload"],
        record["status"],
    )
    return "  ".join([*filter(None, facts), duration(record["total_ms"])])


def _print_verdict(verdict: Json) -> None:
    _say(verdict["sentence"], "bold")
    if verdict["setting"]:
        _say(f"To change it: {verdict['setting']}")


def _table(columns: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="right" if name else "left", no_wrap=True)
    return table


def _show(table: Table, note: str = "") -> None:
    Console().print("", table, sep="\n")
    _say(f"* Batching. {note}".rstrip(), "dim")
    _say("")


def _time(ms: float) -> str:
    return duration(ms) if ms else "-"


def _label(row: Json) -> Text:
    return _text(row["label"] + " *" * row["batching"])


def _bar(row: Json, start: float, share: float, width: int = 32) -> Text:
    before = min(round(start * width), width - 1)
    length = min(round(share * width), width - before)
    full, thin = "█▏" if Console().encoding.startswith("utf") else "#|"
    bar = " " * before + (full * length or thin * (share > 0))
    return Text(bar, "yellow" if row["batching"] else "blue")


def _say(line: str, style: str = "") -> None:
    console = Console()
    console.print(_text(line), style=style, soft_wrap=not console.is_terminal)


def _text(text: str) -> Text:
    """Never markup or a control code, and never beyond what the terminal can encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding))
