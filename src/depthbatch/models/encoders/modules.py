"""What follows a backbone, by sentence-transformers' modules.json and each module's folder."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from depthbatch.backends.interface import SIGMOID, SILU, Activation
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.layers.basic import RMSNorm, Scope
from depthbatch.models.config import Config
from depthbatch.models.encoders.base import TANH, Block, dense
from depthbatch.models.encoders.bert import LayerNorm
from depthbatch.models.encoders.pooling import POOLINGS

MODULES = "modules.json"
_ACTIVATIONS = {"Identity": None, "Tanh": TANH, "Sigmoid": SIGMOID, "SiLU": SILU}
_ACTIVATIONS |= {"GELU": Activation("gelu"), "ReLU": Activation("relu")}
_OLD_POOLING_KEYS = {"cls": "cls_token"}
_OLD_POOLING_KEYS |= {name: f"{name}_tokens" for name in ("max", "mean", "weightedmean")}


def torch_class(config: Config, key: str, usual: str, *implemented: str) -> str:
    """The name of the class of `torch.nn` that a key gives the path of."""
    path = str(config.get(key, f"torch.nn.{usual}"))
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in implemented:
        config.refuse(key)
    return name


@dataclass
class Modules:
    width: int  # of the vector so far
    poolings: list[str] = field(default_factory=list)
    pools_prompt: bool = True
    loaders: list[Callable[[Scope], Block]] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # that hold weights
    normalizes: bool = False  # last of all
    logit_tokens: tuple[int, int | None] | None = None  # for yes, and for no

    @classmethod
    def read(cls, checkpoint: Checkpoint, width: int) -> "Modules":
        modules = cls(width)
        for index, (kind, folder) in enumerate(_listed(checkpoint)):
            name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else ""
            if (name == "Transformer" and not index and not folder) or name == "Dropout":
                continue
            first = {"Pooling": modules._pooling, "LogitScore": modules._logit_score}
            later = {"Dense": modules._dense, "LayerNorm": modules._layer_norm}
            known = later | {"Normalize": modules._normalize} if modules.poolings else first
            if name not in known or not index or modules.logit_tokens:
                raise ConfigError(
                    f"module {index} of {MODULES} is {kind} in {folder or '.'}, which is not"
                    " implemented there. A Transformer in the top folder may be followed by"
                    " Pooling and then Dense, LayerNorm and Normalize, or by LogitScore"
                )
            config = Config(checkpoint.read_json(f"{folder}/config.json"), f"{folder}/config.json")
            config.only("module_input_name", "sentence_embedding", "causal_logits")
            config.only("module_output_name", "sentence_embedding")
            modules.normalizes = name == "Normalize"
            known[name](config, folder)
        return modules

    def _pooling(self, config: Config, folder: str) -> None:
        keys = {name: f"pooling_mode_{_OLD_POOLING_KEYS.get(name, name)}" for name in POOLINGS}
        named = config.get("pooling_mode", [name for name in keys if config.flag(keys[name])])
        self.poolings = named if isinstance(named, list) else [named]
        if not self.poolings or any(str(name) not in POOLINGS for name in self.poolings):
            config.invalid("pooling_mode", f"among {', '.join(POOLINGS)}")
        self.pools_prompt = config.flag("include_prompt", True)
        self.width *= len(self.poolings)

    def _logit_score(self, config: Config, folder: str) -> None:
        has_false = config.get("false_token_id") is not None
        false = config.count("false_token_id", least=0) if has_false else None
        self.logit_tokens = config.count("true_token_id", least=0), false

    def _dense(self, config: Config, folder: str) -> None:
        config.unset("use_residual")
        if config.count("in_features") != self.width:
            config.invalid("in_features", str(self.width))
        activation = _ACTIVATIONS[torch_class(config, "activation_function", "Tanh", *_ACTIVATIONS)]
        shape, bias = (self.width, config.count("out_features")), config.flag("bias", True)
        self.loaders.append(
            lambda scope: dense(scope / folder / "linear", *shape, bias, activation)
        )
        self.folders.append(folder)
        self.width = shape[1]

    def _layer_norm(self, config: Config, folder: str) -> None:
        width = self.width
        self.loaders.append(lambda scope: LayerNorm.load(scope / folder / "norm", width, 1e-5))
        self.folders.append(folder)

    def _normalize(self, config: Config, folder: str) -> None:
        weight = np.full(self.width, self.width**-0.5)
        self.loaders.append(lambda scope: RMSNorm(scope.vector(weight), 1e-24 / len(weight)))


def _listed(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    try:
        entries = json.loads(checkpoint.read(MODULES) or b"[]")
        listed = [(str(entry["type"]), entry["path"]) for entry in entries]
        if all(re.fullmatch(r"(\w[\w.-]*)?", folder) for _, folder in listed):
            return listed
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise ConfigError(
        f"{checkpoint.describe(MODULES)} must be a JSON list of objects, each with a type and the"
        " path of a folder beside it"
    )
