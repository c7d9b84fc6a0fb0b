"""A small template in each publisher's format, and a model that is only a template and a tokenizer.

The templates spell their formats out, so that they check the descriptions in `formats/known.py`.
"""

import functools
import json
import re
from pathlib import Path

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from depthbatch import SamplingParams
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.protocol import Finished, ModelInfo, Output
from depthbatch.core.sampling import Samples
from depthbatch.core.timings import Timings
from depthbatch.frontend.conversation import Conversation, read_messages
from depthbatch.frontend.events import gather
from depthbatch.frontend.intake import Intake
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.tools import read_tools
from depthbatch.frontend.turn import TurnReader
from tests.text.templates import call, calling, result, say

END = "<|stop|>"
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
_CALL = """{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}"""
_JSON = "{{ f.arguments | tojson }}"
_RAW = "{{ v if v is string else v | tojson }}"
_GEMMA = """{% macro g(v) %}{% if v is string %}QUOTE{{ v }}QUOTE\
{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ g(x) }}\
{{ ',' if not loop.last }}{% endfor %}{{ '}' }}\
{% elif v is iterable %}[{% for x in v %}{{ g(x) }}{{ ',' if not loop.last }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""


def _each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


def template(call=None, opening="", comma="", closing="", think=("", ""), start=_TOOLS, say="%s"):
    """Without `call` it writes no calls. `say` is how it writes an answer."""
    thought = (
        "{% if m.reasoning_content %}" + "{{ m.reasoning_content }}".join(think) + "{% endif %}"
    )
    calls = (
        "{% if m.tool_calls %}{{ m.content }}"
        + opening
        + "{% for c in m.tool_calls %}{% set f = c.function %}"
        + f"{call}{{% if not loop.last %}}{comma}{{% endif %}}{{% endfor %}}{closing}"
        + "{% else %}ANSWER{% endif %}"
    )
    body = (thought if think[0] else "") + (calls if call else "ANSWER")
    source = (
        start
        + "{% for m in messages %}<|from|>{{ m.role }}:{% if m.role == 'assistant' %}"
        + body.replace("ANSWER", say % "{{ m.content }}")
        + "{% else %}{{ m.content }}{% endif %}<|stop|>{% endfor %}"
        + "{{ '<|from|>assistant:' if add_generation_prompt }}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # or Jinja would trim some


def _deepseek(call, comma=""):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return template(call, "<｜tool▁calls▁begin｜>", comma, "<｜tool▁calls▁end｜>", _THINK, start="")


def _dsml(block):
    head = """<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">"""
    arguments = _each(f"{head}{_RAW}</｜DSML｜parameter>\n")
    call = '<｜DSML｜invoke name="{{ f.name }}">\n' + arguments + "</｜DSML｜invoke>\n"
    return template(call, f"<｜DSML｜{block}>\n", "", f"</｜DSML｜{block}>", _THINK)


def _glm(gap):
    argument = "<arg_key>{{ k }}</arg_key>" + f"{gap}<arg_value>{_RAW}</arg_value>{gap}"
    call = "<tool_call>{{ f.name }}" + f"{gap}{_each(argument)}</tool_call>"
    return template(call, comma=gap, think=(f"{gap}<think>", f"</think>{gap}"))


def _gemma(opening, closing, quote, think=("", "")):
    call = opening + "call:{{ f.name }}{{ g(f.arguments) }}" + closing
    return template(call, think=think, start=_GEMMA.replace("QUOTE", quote) + _TOOLS)


_THINK = "<think>\n", "\n</think>\n\n"
_ONE_CALL = """{% for m in messages if m.tool_calls and m.tool_calls[1:] %}\
{{ raise_exception('one call a turn') }}{% endfor %}"""
_PYTHON = "{{ f.name }}(" + _each("{{ k }}={{ '%r' % (v,) }}{{ ', ' if not loop.last }}") + ")"
_PARAMETER = "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n"

TEMPLATES = {
    "Hermes": template(f"<tool_call>\n{_CALL}\n</tool_call>", comma="\n", think=_THINK),
    "Qwen XML": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each(_PARAMETER + "</parameter>\n")
        + "</function>\n</tool_call>",
        comma="\n",
        think=_THINK,
    ),
    "Llama": template(_CALL.replace('"arguments"', '"parameters"'), start=_ONE_CALL + _TOOLS),
    "Llama's function tags": template("<function={{ f.name }}>" + _JSON + "</function>"),
    "Mistral v3": template(_CALL[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]"),
    "Mistral v11": template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON),
    "Mistral v13": template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON, think=("[THINK]", "[/THINK]")
    ),
    "Gemma 4": _gemma(
        "<|tool_call>", "<tool_call|>", '<|"|>', ("<|channel>thought\n", "\n<channel|>")
    ),
    "FunctionGemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "Granite 3": template(start="<|start_of_role|>{{ 'Use <|tool_call|>.' if tools }}" + _TOOLS),
    "Phi": template(
        start="{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}"
    ),
    "LFM's Python list": template(_PYTHON, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    "Python list": template(_PYTHON, "[", ", ", "]"),
    "Harmony": template(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON,
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        start=_ONE_CALL + _TOOLS,
        say="<|channel|>final<|message|>%s",
    ),
    "GLM 4.5": _glm("\n"),
    "GLM 4.7": _glm(""),
    # This one takes the arguments as text.
    "DeepSeek V3": _deepseek(
        "function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```", "\n"
    ),
    "DeepSeek V3.1": _deepseek("{{ f.name }}<｜tool▁sep｜>" + _JSON),
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
}

# What publishers make tokens of. Qwen's <parameter=...> is spelled out, as is most of DSML.
_TOKEN = re.compile(r"<[^\s<>={}]+>|\[/?[A-Z_]+\]")
_NEVER_TOKENS = re.compile("</(parameter|function)>|.*DSML")
_UNWRITTEN = "<|tool_call|> <|/tool_call|> <|constrain|> <|call|> <|stop|>"


class Model:
    def __init__(self, source, has_tokens=True, **settings):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        inner = tokenizers.Tokenizer(
            tokenizers.models.BPE({piece: id for id, piece in enumerate(alphabet)}, [])
        )
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        tags = _TOKEN.findall(f"{source} {_UNWRITTEN}") if has_tokens else [END]
        inner.add_special_tokens(sorted({tag for tag in tags if not _NEVER_TOKENS.match(tag)}))
        inner.add_tokens(["｜DSML｜"] * has_tokens)
        settings = {"chat_template": source, "eos_token": END, "bos_token": "", **settings}
        files = {"tokenizer.json": inner.to_str(), "tokenizer_config.json": json.dumps(settings)}
        checkpoint = Checkpoint(Path(__file__), files={k: v.encode() for k, v in files.items()})
        self.tokenizer, self.end = Tokenizer(checkpoint), inner.token_to_id(END)
        self._theirs = LLTokenizer(files["tokenizer.json"], eos_token=self.end)
        size = inner.get_vocab_size()
        info = ModelInfo(size, 1 << 20, None, 1, (), False, (), (), SamplingParams())
        self.intake = Intake(info, self.tokenizer, ChatTemplate(checkpoint))
        self.formats = self.intake.writer.formats

    def choice(self, tools=None, choice=None, parallel=None, constraint=None, **params):
        chat = Conversation(read_messages([say("user", "Hi")]), read_tools(tools, choice, parallel))
        return self.intake.prepare([(chat, SamplingParams(**params))], constraint)[0][0]

    def reply(self, tools, calls, content="", reasoning=""):
        """What the template makes of an assistant's turn: the text that the model would write."""

        def prompt(messages):
            chat = Conversation(read_messages(messages), read_tools(tools, None, None))
            return self.intake.writer.write(chat).text

        made = [call(f"12345678{i}", name, json.dumps(a)) for i, (name, a) in enumerate(calls)]
        turn = calling(*made, content=content) | {"reasoning_content": reasoning}
        before = prompt([say("user", "Hi")])
        whole = prompt([say("user", "Hi"), turn, *(result(c["id"], "Done") for c in made)])
        assert whole.startswith(before)
        return whole[len(before) :].partition(END)[0]

    def hear(self, choice, reply):
        """The output, had the engine sampled this reply: a token for each byte or tag."""
        for token in self.tokenizer.encode(reply + END, False, ""):
            samples = Samples.zeros(1)
            samples.tokens[0] = token
            choice.add(Output(np.array([0]), samples, np.array([1])), 0)
        choice.finish(Finished(0, "stop", Timings(), 0))
        return gather(0, choice.read())

    def matcher(self, choice):
        matcher = LLMatcher(self._theirs, choice.request.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def admits(self, choice, text):
        matcher = self.matcher(choice)
        tokens = self.tokenizer.encode(text, False, "")
        return matcher.consume_tokens(tokens) and matcher.is_accepting()


@functools.cache
def model(name, has_tokens=True):
    return Model(TEMPLATES[name], has_tokens)


def read(shape, pieces):
    """What a client puts together: reasoning, content, calls and whether the calls are whole."""
    reader = TurnReader(shape, SamplingParams())
    events = [event for piece in pieces for event in reader.feed(piece)]
    turn = gather(0, events + reader.finish())
    calls = [(call.name, call.arguments) for call in turn.tool_calls]
    return turn.reasoning, turn.content, calls, reader.has_whole_calls
