"""Fields of other servers' requests that would change the answer, and that we refuse by name."""

from collections.abc import Collection, Mapping
from typing import Any

from depthbatch.core.errors import RequestError

# With the values, besides null, at which each changes nothing.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "custom_logit_processor": (),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "include_reasoning": (True,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora_path": (),
    "mirostat": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "no_repeat_ngram_size": (0,),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_tokens_as_token_ids": (False,),
    "separate_reasoning": (True,),
    "stop_regex": ([],),
    "suffix": ("",),
    "thinking_budget": (),
    "thinking_token_budget": (),
    "top_a": (0,),
    "top_n_sigma": (-1,),
    "truncation_side": ("left",),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}
# The same, by the field that does their job here.
_SPELLED_OTHERWISE: dict[str, dict[str, tuple[Any, ...]]] = {
    "echo with logprobs": {"prompt_logprobs": ()},
    "include_stop_str_in_output": {"no_stop_trim": (False,)},
    "max_tokens": dict.fromkeys(("max_new_tokens", "max_output_tokens", "n_predict"), ()),
    "min_tokens": {"min_new_tokens": (0,)},
    "repetition_penalty": {"repeat_penalty": (1,)},
    "stop": {"stop_sequences": ([],)},
    "structured_outputs": dict.fromkeys(("ebnf", "grammar", "json_schema", "regex"), ()),
    "tools": {"functions": ([],), "function_call": ("none", "auto")},
}
_ON_SOME_ROUTES: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
    **dict.fromkeys(("enable_thinking", "reasoning", "think", "thinking"), (False,)),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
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
            raise not_implemented(name, advice)


def refuse_fields(fields: Mapping[str, Any], refused: Mapping[str, tuple[Any, ...]]) -> None:
    """One dialect's own, each with the values at which it changes nothing."""
    for name, harmless in refused.items():
        if fields.get(name) not in (None, *harmless):
            raise not_implemented(name, " on this route")


def not_implemented(param: str, advice: str = "") -> RequestError:
    return RequestError(f"{param} is not implemented{advice}", param, "unsupported_parameter")
