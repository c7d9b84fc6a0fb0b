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
from typing import Literal, NamedTuple

MAX_COMPILE_SECONDS = 2  # of processor time
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # less than the engine's threads have, so what passes here is safe there
_TOO_COMPLEX = "it is too deep or too complex to compile"

_idle: "queue.SimpleQueue[subprocess.Popen[bytes]]" = queue.SimpleQueue()


class Checked(NamedTuple):
    lark: str = ""  # what a regex or a client's grammar is in llguidance's Lark
    problem: str = ""  # why it can't be used


@functools.lru_cache(maxsize=64)
def check_grammar(text: str, kind: Literal["lark", "regex", "grammar"] = "lark") -> Checked:
    """It waits for the answer, so call it in a thread."""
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
        return Checked(problem=_TOO_COMPLEX)
    # Not the grammar's fault, so not remembered.
    raise RuntimeError(f"the process that checks grammars ended with status {child.returncode}")


def _take_child() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(queue.Empty):
        while (child := _idle.get_nowait()).poll() is not None:
            child.communicate()
        return child
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a panic would quote the client's text
        process_group=0,  # Ctrl-C is for the parent, and this ends when its input does
    )


def _answer_until_the_input_ends() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    tokenizer, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)
        text, kind = json.loads(line)
        try:
            if kind == "regex":
                text = f"start: /{regex_to_lark(text)}/" if text else 'start: ""'
            elif kind == "grammar":
                text = any_to_lark(text)
        except Exception as error:  # the reader of GBNF raises nothing narrower
            checked = Checked(problem=str(error))
        else:
            matcher = LLMatcher(tokenizer, text, log_level=0, limits=limits)
            matcher.compute_bitmask()  # shows a schema that nothing satisfies
            checked = Checked("" if kind == "lark" else text, matcher.get_error())
        print(json.dumps(checked), flush=True)


if __name__ == "__main__":
    os.nice(10)
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_until_the_input_ends).start()
