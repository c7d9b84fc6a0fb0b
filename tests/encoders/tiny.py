"""Tiny random encoders, saved as their publishers save them."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "yes", "no", *(f"w{i}" for i in range(94))]
SHAPE = {"vocab_size": len(WORDS), "hidden_size": 48, "intermediate_size": 70, "pad_token_id": 1}
SHAPE |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 302}
QWEN3 = {"head_dim": 20, "num_attention_heads": 4, "num_key_value_heads": 2}
QWEN3 |= {"bos_token_id": 0, "eos_token_id": 2}
FAMILIES = {"bert": {}, "roberta": {"type_vocab_size": 1}, "xlm-roberta": {"type_vocab_size": 1}}
FAMILIES |= {"mpnet": {}, "qwen3": QWEN3}


def texts(*lengths, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[6:], length)) for length in lengths]


def tiny_encoder(folder, family="bert", head="Model", **changes):
    """Saves it, and returns Transformers' model and tokenizer."""
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | changes)
    torch.manual_seed(0)
    model = getattr(transformers, f"Auto{head}").from_config(config).eval()
    with torch.no_grad():  # or every bias would be 0, and every norm's weight 1
        for name, weight in model.named_parameters():
            is_gain = "norm" in name.lower() and name.endswith("weight")
            weight.normal_(float(is_gain), 1 if "relative" in name else 0.15)
    model.save_pretrained(folder)
    tokenizer = _tokenizer(family)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def _tokenizer(family):
    inner = tokenizers.Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    inner.normalizer, inner.pre_tokenizer = normalizers.NFC(), pre_tokenizers.WhitespaceSplit()
    single, pair = {
        "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
        "qwen3": ("$A [SEP]", "$A $B [SEP]"),
    }.get(family, ("[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"))
    inner.post_processor = processors.TemplateProcessing(single, pair, [("[CLS]", 0), ("[SEP]", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        **{f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")},
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")],
    )


def write_json(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def add_modules(folder, **configs):
    """sentence-transformers' files, for modules by their class and in order."""
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for index, (name, config) in enumerate(configs.items(), 1):
        listed.append({"type": f"sentence_transformers.models.{name}", "path": f"{index}_{name}"})
        if config:
            write_json(folder, f"{index}_{name}/config.json", config)
    write_json(folder, "modules.json", listed)


@torch.no_grad()
def hidden_states(model, ids):
    return model.base_model(torch.tensor([ids])).last_hidden_state[0].numpy()


def vectors(results):
    return np.array([result.outputs.embedding for result in results], np.float32)


def scores(results):
    return np.array([result.outputs.score for result in results], np.float32)
