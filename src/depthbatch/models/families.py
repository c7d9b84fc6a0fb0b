"""Which class serves which `model_type`."""

from depthbatch.core.errors import ConfigError
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.models.dory import Dory
from depthbatch.models.gemma3 import Gemma3
from depthbatch.models.gemma4 import Gemma4
from depthbatch.models.gpt_oss import GptOss
from depthbatch.models.granite import Granite, GraniteMoe
from depthbatch.models.huginn import Huginn
from depthbatch.models.inkling import Inkling
from depthbatch.models.llama import Llama
from depthbatch.models.mistral import Ministral3, Mistral, Mixtral
from depthbatch.models.nanbeige import Nanbeige
from depthbatch.models.ouro import Ouro
from depthbatch.models.phi3 import Phi3
from depthbatch.models.quantization import read_method
from depthbatch.models.qwen import Qwen2, Qwen3, Qwen3Moe
from depthbatch.models.qwen3_5 import Qwen35, Qwen35Moe
from depthbatch.models.smollm3 import SmolLM3

FAMILIES: dict[str, type[Model]] = {
    "dory": Dory,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "huginn_raven": Huginn,
    "inkling2_loop_text": Inkling,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "nanbeige": Nanbeige,
    "ouro": Ouro,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLM3,
}
# Checkpoints that also hold a vision or audio tower: their text model's usual type, and whether its
# head is tied if the config doesn't say.
_WITH_TOWERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "inkling2_loop": ("inkling2_loop_text", False),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
}


def text_config(config: Config) -> Config:
    """The part of a config that describes the model that we serve."""
    if (usual := _WITH_TOWERS.get(str(config.get("model_type")))) is None:
        return config
    text = config.section("text_config")
    tied = config.flag("tie_word_embeddings", usual[1]) or text.flag("tie_word_embeddings")
    shared = {key: config.get(key) for key in ("dtype", "torch_dtype", "quantization_config")}
    outer = {"architectures": config.get("architectures"), "tie_word_embeddings": tied}
    return text.with_defaults(shared | {"model_type": usual[0]}).updated(outer)


def model_for(config: Config) -> Model:
    """The model that a config describes, without its weights."""
    text = text_config(config)
    family, named = FAMILIES.get(str(text.get("model_type"))), text.get("architectures")
    if family is None or (named and named not in [[name] for name in family.architectures]):
        raise ConfigError(
            f"architecture {named} of model_type {text.get('model_type')!r} is not implemented;"
            f" these types are, for generating text: {', '.join(sorted(FAMILIES | _WITH_TOWERS))}"
        )
    read_method(text)
    return family(text.with_defaults(family.defaults))
