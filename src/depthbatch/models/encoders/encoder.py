"""Which checkpoints are encoders, and one put together from its files."""

from collections.abc import Sequence
from typing import cast

from depthbatch.backends.interface import Backend, Ops, Value
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.encoding import EncoderInfo, Task
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions
from depthbatch.layers.basic import Scope
from depthbatch.models.config import Config
from depthbatch.models.encoders.base import Backbone
from depthbatch.models.encoders.bert import Bert, MPNet, Roberta, XlmRoberta
from depthbatch.models.encoders.modules import MODULES, Modules, torch_class
from depthbatch.models.encoders.pooling import POOLINGS
from depthbatch.models.encoders.qwen import Qwen3Backbone
from depthbatch.models.quantization import read_method
from depthbatch.weights.weight import Reader

BACKBONES: dict[str, type[Backbone]] = {
    "bert": Bert,
    "mpnet": MPNet,
    "qwen3": Qwen3Backbone,
    "roberta": Roberta,
    "xlm-roberta": XlmRoberta,
}
_CLASSIFIER = "ForSequenceClassification"
_SETTINGS = "config_sentence_transformers.json"
_TEXT_SETTINGS = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]


def is_encoder(checkpoint: Checkpoint, options: EngineOptions) -> bool:
    if options.convert != "auto":
        return options.convert != "none"
    config = Config(checkpoint.read_json(checkpoint.config_name))
    if (backbone := BACKBONES.get(str(config.get("model_type")))) and not backbone.is_decoder:
        return True
    has_no_head = backbone and config.get("architectures") not in (None, ["Qwen3ForCausalLM"])
    return bool(has_no_head or checkpoint.read(MODULES))


class Encoder:
    runs_in_bfloat16 = True

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self.config = config = Config(checkpoint.read_json(checkpoint.config_name))
        self.backbone = backbone = _backbone_for(config)
        self.architectures = config.get("architectures") or backbone.architectures
        self.vocabulary = backbone.vocabulary
        self.modules = modules = Modules.read(checkpoint, backbone.width)

        self._classifies = self.architectures[0].endswith(_CLASSIFIER) and not modules.poolings
        if self._classifies:
            if (labels := len(config.get("id2label", ())) or config.get("num_labels", 2)) != 1:
                raise ConfigError(f"a reranker has one label, and config.json gives {labels}")
        elif options.convert == "classify" and not (modules.logit_tokens or modules.poolings):
            modules.logit_tokens = _yes_and_no(checkpoint)
        if modules.logit_tokens and not backbone.is_decoder:
            raise ConfigError(f"{self.architectures[0]} has no head that could score a pair")
        if max(filter(None, modules.logit_tokens or ()), default=0) >= self.vocabulary:
            raise ConfigError("the tokens for yes and no must be in the model's vocabulary")
        task: Task = "score" if self._classifies or modules.logit_tokens else "embed"
        if options.convert == ("embed" if task == "score" else "classify"):
            raise ConfigError(f"convert is {options.convert}, but this model can only {task}")
        usual = "lasttoken" if backbone.is_decoder else "cls" if self._classifies else "mean"
        self.poolings = [POOLINGS[name] for name in modules.poolings or [usual]]
        self.info = self._describe(checkpoint, options, task)

    def load_from(self, reader: Reader, backend: Backend) -> None:
        scope = Scope(reader, backend)
        self.backbone.load(scope)
        self._head = [load(scope) for load in self.modules.loaders]
        if self._classifies:
            self._head += self.backbone.classifier(scope)
        elif tokens := self.modules.logit_tokens:
            self._head.append(cast(Qwen3Backbone, self.backbone).logit(scope, *tokens))
        else:
            scope.skip("classifier")

    @property
    def has_head(self) -> bool:
        return bool(self._head)

    def body(self, ops: Ops) -> Sequence[Value]:
        return [self.backbone(ops)]

    def head(self, ops: Ops, pooled: Value) -> Sequence[Value]:
        for block in self._head:
            pooled = block(ops, pooled)
        return [pooled]

    def _describe(self, checkpoint: Checkpoint, options: EngineOptions, task: Task) -> EncoderInfo:
        settings = Config(checkpoint.read_json(_SETTINGS), _SETTINGS)
        settings.only("model_type", "SentenceTransformer" if task == "embed" else "CrossEncoder")
        name = next(filter(checkpoint.read, _TEXT_SETTINGS), _TEXT_SETTINGS[0])
        text = Config(checkpoint.read_json(name), name)
        text.unset("query_length", "document_length", "query_expansion")
        text.unset("model_args", "tokenizer_args", "config_args")
        text.unset("model_kwargs", "processor_kwargs", "config_kwargs")
        if text.get("processing_kwargs") != {"chat_template": {"add_generation_prompt": True}}:
            text.unset("processing_kwargs")

        most = self.backbone.context
        declared = checkpoint.tokenizer_settings().get("model_max_length")
        usual = int(min(most, declared)) if isinstance(declared, int | float) else most
        context, limited_by = min(most, text.count("max_seq_length", usual)), None
        if options.max_model_len:
            if options.max_model_len > most:
                problem = f"max_model_len is {options.max_model_len}"
                raise ConfigError(f"{problem}, but the model's context is {most}")
            context, limited_by = options.max_model_len, "--max-model-len"

        prompts = settings.section("prompts").values
        prompts = {name: prompt or "" for name, prompt in prompts.items()}
        if not all(isinstance(prompt, str) for prompt in prompts.values()):
            settings.invalid("prompts", "an object of texts")
        if (default := settings.get("default_prompt_name")) not in (None, *prompts):
            settings.invalid("default_prompt_name", "the name of one of its prompts")
        width = self.modules.width if task == "embed" else 1
        cut = min(width, settings.count("truncate_dim", width))
        return EncoderInfo(
            task=task,
            vocabulary=self.vocabulary,
            context=context,
            context_limited_by=limited_by if context < most else None,
            width=width,
            prompts=prompts,
            default_prompt=prompts.get(default, ""),
            pools_prompt=self.modules.pools_prompt,
            lower_case=text.flag("do_lower_case"),
            normalizes=self.modules.normalizes,
            dimensions=self._dimensions(width, cut),
            default_dimensions=cut,
            sigmoid=task == "score" and self._score_activation(settings) == "Sigmoid",
            is_decoder=self.backbone.is_decoder,
            answers_yes_or_no=bool(self.modules.logit_tokens),
        )

    def _dimensions(self, width: int, usual: int) -> tuple[int, ...] | None:
        """Qwen3's embedders are trained to be cut, though their files don't say so."""
        if listed := self.config.numbers("matryoshka_dimensions"):
            return tuple(sorted({width, usual, *(int(n) for n in listed if 1 <= n < width)}))
        is_free = self.config.flag("is_matryoshka", self.backbone.is_decoder)
        return None if is_free else tuple(sorted({width, usual}))

    def _score_activation(self, settings: Config) -> str:
        """It has been kept in three places, of which the newest counts."""
        places = (
            (settings, "activation_fn"),
            (self.config.section("sentence_transformers"), "activation_fn"),
            (self.config, "sbert_ce_default_activation_function"),
        )
        config, key = next((place for place in places if place[0].get(place[1])), places[0])
        return torch_class(config, key, "Sigmoid", "Sigmoid", "Identity")


def _backbone_for(config: Config) -> Backbone:
    kind, named = str(config.get("model_type")), config.get("architectures")
    family = BACKBONES.get(kind)
    if family is None or (named and named not in [[name] for name in family.architectures]):
        raise ConfigError(
            f"architecture {named} of model_type {kind!r} is not implemented as an embedder or a"
            f" reranker; these types are: {', '.join(BACKBONES)}"
        )
    config.unset("auto_map")  # its own code may compute something else
    read_method(config)
    return family(config.with_defaults(family.defaults))


def _yes_and_no(checkpoint: Checkpoint) -> tuple[int, int]:
    match checkpoint.read_json("tokenizer.json"):
        case {"model": {"vocab": {"yes": int(yes), "no": int(no)}}}:
            return yes, no
    raise ConfigError("convert classify needs tokens for yes and no in tokenizer.json")
