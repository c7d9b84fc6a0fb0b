"""The publishers' formats. Where several fit a template equally well, the first is taken."""

from depthbatch.frontend.formats.description import (
    CallFormat,
    Json,
    JsonCall,
    Literals,
    ReasoningFormat,
    Spelling,
    Tagged,
)


def _list(opening: str, closing: str = "", call: str = "$arguments") -> Spelling:
    return Spelling(call, f"{opening}[", ", ", f"]{closing}")


def _deepseek(name: str, call: str, separator: str = "") -> CallFormat:
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    spelling = Spelling(call, "<｜tool▁calls▁begin｜>", separator, "<｜tool▁calls▁end｜>")
    return CallFormat(name, Json(), spelling)


def _dsml(name: str, block: str) -> CallFormat:
    argument = '<｜DSML｜parameter name="$key" string="{}">$value</｜DSML｜parameter>\n'
    call = '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n'
    spelling = Spelling(call, f"<｜DSML｜{block}>\n", "", f"</｜DSML｜{block}>")
    return CallFormat(name, Tagged(argument.format("true"), argument.format("false")), spelling)


def _glm(name: str, gap: str) -> CallFormat:
    return CallFormat(
        name,
        Tagged(f"<arg_key>$key</arg_key>{gap}<arg_value>$value</arg_value>{gap}"),
        Spelling(f"<tool_call>$name{gap}$arguments</tool_call>", separator=gap),
        turn_ends=("<|observation|>",),
    )


PYTHON = Literals(("(", ")"), "=", ", ", constants=("True", "False", "None"), bare_keys=False)
_MISTRAL = Spelling("[TOOL_CALLS]$name[ARGS]$arguments")

HERMES = CallFormat(
    "Hermes",
    JsonCall(),
    Spelling("<tool_call>\n$arguments\n</tool_call>", separator="\n"),
    signs=("<tool_call>",),
)
LLAMA = CallFormat(
    "Llama",
    JsonCall("parameters"),
    Spelling("$arguments", separator="; "),
    parallel=False,
    lead="<|python_tag|>",
    turn_ends=("<|eom_id|>",),
)

CALL_FORMATS = (
    CallFormat(
        "Granite 3",
        JsonCall(),
        _list("<|tool_call|>"),
        (_list("<tool_call>"),),
        signs=("<|tool_call|>", "<|start_of_role|>"),
    ),
    CallFormat(
        "Phi",
        JsonCall(),
        _list("<|tool_call|>", "<|/tool_call|>"),
        (Spelling("<|tool_call|>$arguments<|/tool_call|>"), _list("functools")),
        signs=("<|tool|>", "<|/tool|>"),
    ),
    CallFormat(
        "LFM's Python list",
        PYTHON,
        _list("<|tool_call_start|>", "<|tool_call_end|>", "$name$arguments"),
        signs=("<|tool_call_start|>",),
    ),
    HERMES,
    CallFormat(
        "Qwen XML",
        Tagged("<parameter=$key>\n$value\n</parameter>\n"),
        Spelling(
            "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>", separator="\n"
        ),
    ),
    _glm("GLM 4.5", "\n"),
    _glm("GLM 4.7", ""),
    CallFormat("Mistral v3", JsonCall(id_key="id"), _list("[TOOL_CALLS]$gap")),
    CallFormat(
        "Mistral v11",
        Json(),
        Spelling("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),
        (_MISTRAL,),
    ),
    CallFormat("Mistral v13", Json(), _MISTRAL),
    CallFormat(
        "Gemma 4",
        Literals(quote='<|"|>', sorts_keys=True),
        Spelling("<|tool_call>call:$name$arguments<tool_call|>"),
        turn_ends=("<|tool_response>",),
    ),
    CallFormat(
        "FunctionGemma",
        Literals(quote="<escape>", sorts_keys=True),
        Spelling("<start_function_call>call:$name$arguments<end_function_call>"),
        turn_ends=("<start_function_response>",),
    ),
    CallFormat(
        "Harmony",
        Json(),
        Spelling("<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments"),
        (
            Spelling(" to=functions.$name<|channel|>commentary json<|message|>$arguments"),
            Spelling("<|channel|>$any to=functions.$name$any<|message|>$arguments"),
            Spelling("to=functions.$name<|channel|>$any<|message|>$arguments"),
        ),
        parallel=False,
        turn_ends=("<|call|>", "<|return|>"),
    ),
    _deepseek("DeepSeek V3", "function<｜tool▁sep｜>$name\n```json\n$arguments\n```", "\n"),
    _deepseek("DeepSeek V3.1", "$name<｜tool▁sep｜>$arguments"),
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    CallFormat(
        "Llama's function tags",
        Json(),
        Spelling("<function=$name>$arguments</function>"),
        turn_ends=LLAMA.turn_ends,
    ),
    LLAMA,
    CallFormat(
        "Python list",
        PYTHON,
        _list("", call="$name$arguments"),
        lead=LLAMA.lead,
        turn_ends=LLAMA.turn_ends,
    ),
)

THINK = ReasoningFormat("<think>", "</think>")

REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        answer="<|channel|>final<|message|>",
        preamble="<|channel|>commentary<|message|>",
        between="<|start|>assistant",
        wrappers=("<|channel|>final <|constrain|>$any<|message|>",),
        sign="<|channel|>final",
    ),
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat(  # Granite 3.3
        "<think>", "</think>", wrappers=("<response>", "</response>"), sign="<response></response>"
    ),
    ReasoningFormat("Here is my thought process:", "Here is my response:"),  # Granite 3.2
    ReasoningFormat("<think>", "</think>", lead="\n", sign="<arg_key>"),  # GLM
    THINK,
)
