"""What a checkpoint's generation_config.json and the operator's options mean for requests."""

from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.options import EngineOptions
from depthbatch.core.params import SamplingParams
from depthbatch.models.config import Config

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def eos_tokens(*configs: Config) -> tuple[int, ...]:
    tokens: set[int] = set()
    for config in configs:
        declared = config.get("eos_token_id", [])
        declared = declared if isinstance(declared, list) else [declared]
        if any(type(token) is not int or token < 0 for token in declared):
            config.invalid("eos_token_id", "a token id or a list of them")
        tokens.update(declared)
    return tuple(sorted(tokens))


def default_params(generation: Config, options: EngineOptions, loops: int) -> SamplingParams:
    for key in ("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"):
        generation.only(key, 1)
    generation.unset(
        "no_repeat_ngram_size",
        "bad_words_ids",
        "suppress_tokens",
        "begin_suppress_tokens",
        "sequence_bias",
        "penalty_alpha",
        "epsilon_cutoff",
        "eta_cutoff",
        "min_length",
        "min_new_tokens",
        "forced_bos_token_id",
        "forced_eos_token_id",
    )
    sampling = {key: generation.get(key) for key in _SAMPLING_KEYS}
    if generation.get("do_sample") is False:
        sampling["temperature"] = 0
    try:
        return SamplingParams(
            **sampling,
            max_tokens=generation.get("max_new_tokens"),
            stop=generation.get("stop_strings"),
            depth=options.depth or loops,
            exit_criterion=options.exit_criterion,
            exit_threshold=options.exit_threshold,
            min_depth=options.min_depth,
        )
    except RequestError as error:
        place = "" if hasattr(options, str(error.param)) else "in generation_config.json, "
        raise ConfigError(f"{place}{error}") from None
