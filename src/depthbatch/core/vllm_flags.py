"""What each of vLLM's flags means here, on the command line, in a config file and for `LLM`.

A flag is accepted if we do what it asks, or if it only tunes a part of vLLM that we don't have.
Any other is refused, with what to do instead.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from depthbatch.core.errors import ConfigError

logger = logging.getLogger("depthbatch")

YAML_SUFFIXES = ".yaml", ".yml"  # of a config file that was written for vLLM
SHORT_FORMS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "": 1}
_SWITCH, _OFF, _NEVER = ("true", "false"), ("false",), ()
_CONVERSIONS = {"generate": "none", "embed": "embed", "embedding": "embed", "score": "classify"}
# Those whose markers frontend/formats/known.py has.
_REASONING_PARSERS = (
    *("deepseek_r1", "deepseek_v3", "gemma4", "glm45", "granite", "kimi_k2", "minimax_m2"),
    *("mistral", "olmo3", "openai_gptoss", "qwen3"),
)

Options = dict[str, Any]


class Flag(NamedTuple):
    values: Collection[str] | None = None  # that are accepted; None means any
    advice: str = "it takes true or false"  # for the other values
    note: str = ""  # logged when it is accepted
    ours: Callable[[str, Any], Options] = lambda name, value: {}  # from its name and value

    @property
    def is_switch(self) -> bool:
        return "false" in (self.values or ())


def _switch_for(ours: str) -> Flag:
    def convert(name: str, value: Any) -> Options:
        return {ours: (str(value).lower() == "true") != name.startswith("no_")}

    return Flag(_SWITCH, ours=convert)


def _size(name: str, value: Any) -> Options:
    if name == "max_model_len" and str(value).lower() in ("auto", "-1"):
        return {name: None}
    if not isinstance(value, str):
        return {name: value}
    size = re.fullmatch(r"(\d{1,20}(?:\.\d{1,9}(?=[kmg]))?)([kmgKMG]?)", value.strip())
    if not size:
        raise ValueError("it takes a whole number, or a size: 32k is 32,000 and 32K is 32,768")
    return {name: int(Decimal(size[1]) * _UNITS[size[2]])}


def _dtype(name: str, value: Any) -> Options:
    if value in ("half", "float16"):
        logger.warning("--dtype %s runs as bfloat16, which is as large but rounds more.", value)
        return {name: "bfloat16"}
    return {name: "float32" if value == "float" else value}


def _origins(name: str, value: Any) -> Options:
    origins = json.loads(value) if isinstance(value, str) else value
    if not isinstance(origins, list) or not all(isinstance(each, str) for each in origins):
        raise ValueError("it takes a JSON list of sites")
    return {"cors_origins": origins}


def _task(name: str, value: Any) -> Options:
    convert = _CONVERSIONS.get(str(value).lower())
    return {"convert": convert} if convert else {}


def _runner(name: str, value: Any) -> Options:
    if str(value).lower() == "pooling":
        logger.warning("--runner pooling has no effect: the model's files and --convert decide.")
    return _task(name, value)


_TABLE = {
    # Ours too, under another name or with other values.
    "max_model_len max_num_batched_tokens kv_cache_tokens": Flag(ours=_size),
    "dtype": Flag(ours=_dtype),
    "kv_cache_dtype": Flag(
        ours=lambda name, value: {name: "fp8" if value == "fp8_e4m3" else value}
    ),
    "allowed_origins": Flag(ours=_origins),
    "enable_prefix_caching": _switch_for("prefix_caching"),
    "enable_log_requests": _switch_for("log_stdout"),
    "load_format": Flag(
        ("auto", "safetensors", "gguf", "dummy"),
        "use a checkpoint in safetensors or GGUF",
        ours=lambda _, value: {"random_weights": True} if str(value).lower() == "dummy" else {},
    ),
    # Always so.
    "trust_remote_code": Flag(
        _SWITCH, note="we never run a checkpoint's code, and implement each model ourselves"
    ),
    "enable_chunked_prefill": Flag(
        _SWITCH, note="prompts are always run in chunks of up to --max-num-batched-tokens"
    ),
    "tool_call_parser": Flag(note="the chat template decides how calls are written and read"),
    "reasoning_parser": Flag(
        _REASONING_PARSERS, "leave it out, and the chat template decides how reasoning is read"
    ),
    "enable_auto_tool_choice enable_prompt_tokens_details enable_request_id_headers"
    " language_model_only": Flag(_SWITCH),
    # They tune what we don't have, and change no answer.
    "enforce_eager async_scheduling enable_expert_parallel enable_flashinfer_autotune"
    " disable_cascade_attn disable_custom_all_reduce disable_hybrid_kv_cache_manager"
    " disable_frontend_multiprocessing disable_fastapi_docs disable_log_requests disable_log_stats"
    " disable_uvicorn_access_log use_tqdm_on_load": Flag(_SWITCH),
    "block_size swap_space num_scheduler_steps distributed_executor_backend compilation_config"
    " optimization_level max_cudagraph_capture_size max_seq_len_to_capture attention_backend"
    " attention_config moe_backend guided_decoding_backend uvicorn_log_level max_log_len"
    " limit_mm_per_prompt mm_encoder_tp_mode mm_processor_cache_gb mm_processor_cache_type"
    " mm_processor_kwargs allowed_local_media_path": Flag(),
    # Only with some values.
    "tensor_parallel_size pipeline_parallel_size data_parallel_size decode_context_parallel_size"
    " nnodes": Flag(
        ("1",),
        "a model runs on one device. Use --quantization int8 to make it fit, or --replicas N"
        " --device cuda for a copy on each of N GPUs",
    ),
    "cpu_offload_gb": Flag(("0", "0.0"), "use --quantization int8, or --device cpu"),
    "runner": Flag(("auto", "generate", "pooling"), "leave it out", ours=_runner),
    "task": Flag(("auto", *_CONVERSIONS), "leave it out", ours=_task),
    "tokenizer_mode config_format": Flag(("auto", "hf"), "use a Hugging Face checkpoint"),
    "model_impl": Flag(("auto", "vllm"), "leave it out, since we implement each model ourselves"),
    "chat_template_content_format": Flag(("auto", "string"), "leave it out"),
    "scheduling_policy": Flag(("fcfs", "priority"), "use workloads, in --config"),
    "response_role": Flag(("assistant",), "leave it out"),
    "max_logprobs": Flag(("20",), "leave it out, and a request may ask for up to 20"),
    "generation_config override_generation_config": Flag(
        ("auto",), "send the values in each request, or edit the model's generation_config.json"
    ),
    # Refused.
    "seed": Flag(_NEVER, "send a seed in each request, which then gives the same answer always"),
    "default_chat_template_kwargs": Flag(_NEVER, "send chat_template_kwargs in each request"),
    "pooler_config override_pooler_config": Flag(
        _NEVER, "edit 1_Pooling/config.json in a copy of the model"
    ),
    "hf_overrides rope_scaling rope_theta": Flag(_NEVER, "edit config.json in a copy of the model"),
    "tokenizer_revision": Flag(
        _NEVER, "download that revision, and give its folder to --tokenizer"
    ),
    "download_dir": Flag(_NEVER, "set the variable HF_HUB_CACHE"),
    "hf_token": Flag(_NEVER, "set the variable HF_TOKEN"),
    "kv_cache_memory_bytes num_gpu_blocks_override": Flag(_NEVER, "use --kv-cache-tokens"),
    "speculative_config speculative_model num_speculative_tokens": Flag(
        _NEVER, "leave it out. A looped model drafts for itself, by --speculation"
    ),
    "enable_lora": Flag(_OFF, "merge the adapter into the weights"),
    "lora_modules max_loras max_lora_rank": Flag(_NEVER, "merge the adapter into the weights"),
    "uds middleware": Flag(_NEVER, "put a proxy in front"),
    "enable_ssl_refresh": Flag(_OFF, "send SIGHUP when the certificate has been renewed"),
    "collect_detailed_traces": Flag(_NEVER, "leave it out, since every span has its parts"),
    "enable_sleep_mode headless": Flag(_OFF, "leave it out"),
    "kv_transfer_config logits_processors tool_parser_plugin reasoning_parser_plugin"
    " tool_server": Flag(_NEVER, "leave it out, since we load no plugins or connectors"),
}
FLAGS = {name: flag for names, flag in _TABLE.items() for name in names.split()}
FLAGS |= {
    f"no_{name}": flag._replace(values=_SWITCH) for name, flag in FLAGS.items() if flag.is_switch
}


def from_vllm(options: Mapping[str, Any]) -> Options:
    """Our options for vLLM's. Those that the table lacks pass through."""
    result: Options = {}
    for spelled, value in options.items():
        name = spelled.replace("-", "_")
        for key, ours in (_translate(name, value) if name in FLAGS else {spelled: value}).items():
            if result.setdefault(key, ours) is not ours and result[key] != ours:
                raise ConfigError(f"{key} is given twice, with different values")
    return result


def _translate(name: str, value: Any) -> Options:
    flag, shown = FLAGS[name], f"--{name.replace('_', '-')}"
    if value is None:  # vLLM's way to leave a keyword out
        return {}
    if flag.values is not None and str(value).lower() not in flag.values:
        only = f", except as {', '.join(flag.values)}" if flag.values and not flag.is_switch else ""
        raise ConfigError(f"{shown} is not implemented{only}: {flag.advice}")
    if flag.note:
        logger.warning("%s has no effect: %s.", shown, flag.note)
    try:
        return flag.ours(name, value)
    except ValueError as error:
        raise ConfigError(f"{shown}: {error}") from None
