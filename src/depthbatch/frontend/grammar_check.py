"""Compiles a client's grammar in a spare process before the engine is given it.

Small schemas can overflow llguidance's stack, or keep it busy for minutes. Neither can be caught
or stopped in the process where it happens.
"""

import contextlib
import functools
import json
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

from depthbatch.frontend.schemas import Schema, close_objects, drop_unsupported

MAX_COMPILE_SECONDS = 2  # of processor time
_MEMORY_BYTES = 2 << 30
_MAX_SCHEMA_GROWTH = 8  # times; closing an object repeats keys, and the parent must read them
_STACK_BYTES = 2 << 20  # less than the engine's threads have, so what passes here is safe there
TOO_COMPLEX = "it is too deep or too complex to compile"

_idle: "queue.SimpleQueue[subprocess.Popen[bytes]]" = queue.SimpleQueue()


class Checked(NamedTuple):
    text: str = ""  # as llguidance takes it: Lark for a regex or a grammar, or rewritten schemas
    problem: str = ""  # why it can't be used


@functools.lru_cache(maxsize=64)
def check_grammar(
    text: str, kind: Literal["lark", "regex", "grammar", "schemas"] = "lark"
) -> Checked:
    """It waits for the answer, so call it in a thread. Schemas come one to a line."""
    child = _take_child()
    assert child.stdin and child.stdout
    child.stdin.write(json.dumps([text, kind]).encode() + b"\n")
    child.stdin.flush()
    if answer := child.stdout.readline():
        _idle.put(child)
        return Checked(*json.loads(answer))
    child.communicate()
    if child.returncode == -signal.SIGPROF:
        return Checked(problem=f"it takes over {MAX_COMPILE_SECONDS} seconds to compile")
    if -child.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return Checked(problem=TOO_COMPLEX)
    # Not the grammar's fault, so not remembered.
    raise RuntimeError(f"the process that checks grammars ended with status {child.returncode}")


def _take_child() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(queue.Empty):
        while (child := _idle.get_nowait()).poll() is not None:
            child.communicate()
        return child
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a panic would quote the client's text
        process_group=0,  # Ctrl-C is for the parent, and this ends when its input does
    )


def _answer_until_the_input_ends() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    tokenizer, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)

    def problem_of(lark: str) -> str:
        matcher = LLMatcher(tokenizer, lark, log_level=0, limits=limits)
        matcher.compute_bitmask()  # shows a schema that nothing satisfies
        return matcher.get_error()

    def answer(text: str, kind: str) -> Checked:
        if kind == "lark":
            return Checked(problem=problem_of(text))
        if kind == "schemas":
            lines = "\n".join(_rewritten(line, problem_of) for line in text.split("\n"))
            too_long = len(lines) > _MAX_SCHEMA_GROWTH * max(len(text), 1 << 16)
            return Checked(problem=TOO_COMPLEX) if too_long else Checked(lines)
        try:
            if kind == "regex":
                lark = f"start: /{regex_to_lark(text)}/" if text else 'start: ""'
            else:
                lark = any_to_lark(text)
        except Exception as error:  # the reader of GBNF raises nothing narrower
            return Checked(problem=str(error))
        return Checked(lark, problem_of(lark))

    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)
        try:
            checked = answer(*json.loads(line))
        except MemoryError:
            checked = Checked(problem=TOO_COMPLEX)
        print(json.dumps(checked), flush=True)


def _rewritten(text: str, problem_of: Callable[[str], str]) -> str:
    def problem_of_schema(schema: Schema) -> str:
        return problem_of(f"start: %json {json.dumps(schema)}")

    schema = json.loads(text)
    if schema["x-guidance"]["lenient"]:
        drop_unsupported(schema, problem_of_schema)
    # Closing can make the branches of a oneOf seem to exclude each other, when they do not.
    elif '"oneOf"' in text and problem_of_schema(schema):
        return text
    close_objects(schema)
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


if __name__ == "__main__":
    os.nice(10)
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_until_the_input_ends).start()
