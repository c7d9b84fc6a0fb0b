"""Fields of other servers' requests that would change the answer, and that we refuse by name."""

from collections.abc import Collection, Mapping
from typing import Any

from depthbatch.errors import RequestError

# With the values, besides null, at which each changes nothing.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "logits_processors": ([],),
    "lora_path": (),
    "mirostat": (0,),
    "modalities": (["text"],),
    "no_stop_trim": (False,),
    "prompt_embeds": (),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "thinking_token_budget": (),
    "top_a": (0,),
    "top_n_sigma": (-1,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": (),
    "web_search_options": (),
    "xtc_probability": (0,),
}
# The same, by the field that does their job here.
_SPELLED_OTHERWISE: dict[str, dict[str, tuple[Any, ...]]] = {
    "chat_template_kwargs": dict.fromkeys(
        ("enable_thinking", "reasoning", "reasoning_effort", "thinking"), ()
    ),
    "echo with logprobs": {"prompt_logprobs": ()},
    "max_tokens": dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict"), ()),
    "min_tokens": {"min_new_tokens": (0,)},
    "repetition_penalty": {"repeat_penalty": (1,)},
    "response_format": dict.fromkeys(
        ("ebnf", "grammar", "json_schema", "regex", "structured_outputs"), ()
    )
    | {f"guided_{kind}": () for kind in ("choice", "grammar", "json", "regex")},
    "stop": {"stop_sequences": ([],)},
    "tools": {"functions": ([],), "function_call": ("none", "auto")},
}
_ON_SOME_ROUTES: dict[str, tuple[Any, ...]] = {
    "echo": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
_REFUSED = {
    name: (harmless, advice)
    for advice, fields in {
        "": _NOT_IMPLEMENTED,
        " on this route": _ON_SOME_ROUTES,
        **{f": use {ours}": theirs for ours, theirs in _SPELLED_OTHERWISE.items()},
    }.items()
    for name, harmless in fields.items()
}


def refuse_unsupported(fields: Mapping[str, Any], implemented: Collection[str]) -> None:
    for name, (harmless, advice) in _REFUSED.items():
        if fields.get(name) not in (None, *harmless) and name not in implemented:
            raise RequestError(f"{name} is not implemented{advice}", name, "unsupported_parameter")
