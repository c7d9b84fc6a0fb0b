"""Which class serves which `model_type`."""

from depthbatch.core.errors import ConfigError
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.models.huginn import Huginn
from depthbatch.models.llama import Llama, Mistral, Qwen2, Qwen3
from depthbatch.models.nanbeige import Nanbeige
from depthbatch.models.ouro import Ouro

FAMILIES: dict[str, type[Model]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "ouro": Ouro,
    "huginn_raven": Huginn,
    "nanbeige": Nanbeige,
}


def model_for(config: Config) -> Model:
    """The model that a config describes, without its weights."""
    family = FAMILIES.get(str(config.get("model_type")))
    architectures = config.get("architectures")
    if family is None or (architectures and architectures != [family.architecture]):
        known = ", ".join(family.architecture for family in FAMILIES.values())
        raise ConfigError(
            f"architecture {architectures} of model_type {config.get('model_type')!r} is not"
            f" implemented; these are: {known}"
        )
    config.unset("quantization_config")
    return family(config)
