"""A GGUF file of Dory-4B's shape, with random Q4_K weights and no tokenizer.

Unlike `--random-weights`, a file is packed once, and servers share its pages.
"""

import json
from pathlib import Path

import gguf
import numpy as np

SHAPE = json.loads((Path(__file__).parent / "shapes/dory-4b.json").read_text())
WIDTH, INNER, HEAD = (SHAPE[key] for key in ("hidden_size", "intermediate_size", "head_dim"))
QUERIES, KEYS = HEAD * SHAPE["num_attention_heads"], HEAD * SHAPE["num_key_value_heads"]
LAYERS, VOCABULARY = SHAPE["num_hidden_layers"], SHAPE["vocab_size"]
LOOPED = LAYERS - SHAPE["n_input_layers"] - SHAPE["n_output_layers"]
ATTENTION = {
    **dict.fromkeys(("attn_q", "attn_gate"), (QUERIES, WIDTH)),
    **dict.fromkeys(("attn_k", "attn_v"), (KEYS, WIDTH)),
    **dict.fromkeys(("attn_qk_scale", "attn_gate_scale"), (QUERIES,)),
    "attn_output": (WIDTH, QUERIES),
    "residual_alpha": (WIDTH,),
}
MLP = {
    **dict.fromkeys(("ffn_gate", "ffn_up"), (INNER, WIDTH)),
    **dict.fromkeys(("ffn_gate_scale", "ffn_up_scale"), (INNER,)),
    "ffn_down": (WIDTH, INNER),
    "residual_alpha": (WIDTH,),
}
METADATA = {
    "block_count": 2 * LAYERS,
    "input_layer_count": 2 * SHAPE["n_input_layers"],
    "output_layer_count": 2 * SHAPE["n_output_layers"],
    "num_loops": SHAPE["n_recurrent_loops"],
    "layer_pattern": "S-S-S-*-" * (LAYERS // 4),
    "context_length": SHAPE["max_position_embeddings"],
    "embedding_length": WIDTH,
    "feed_forward_length": INNER,
    "attention.head_count": QUERIES // HEAD,
    "attention.head_count_kv": KEYS // HEAD,
    "attention.key_length": HEAD,
    "attention.sliding_window": SHAPE["sliding_window"],
    "rope.profile": [2, 1, 2, 1, 2, 1, 1, 1] * (LAYERS // 4),
    "rope.freq_base": 1e7,
    "rope.freq_base_2": 1e4,
}


def multiply_adds(depth):
    """In the matrices that one token meets."""
    layer = sum(np.prod(shape) for shape in (ATTENTION | MLP).values() if len(shape) == 2)
    return layer * (LAYERS + (depth - 1) * LOOPED) + VOCABULARY * WIDTH


def random_dory(folder):
    if (path := Path(folder, "dory-4b-random-Q4_K.gguf")).exists():
        return path
    shapes = dict.fromkeys(("token_embd", "output"), (VOCABULARY, WIDTH))
    shapes["output_scale"] = (VOCABULARY,)
    for block in range(2 * LAYERS):
        shapes |= {f"blk.{block}.{k}": v for k, v in (MLP if block % 2 else ATTENTION).items()}
    writer, random = gguf.GGUFWriter(path.with_suffix(".part"), "dory"), np.random.default_rng(0)
    for key, value in METADATA.items():
        writer.add_key_value(f"dory.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", random.normal(0, 0.03, shape).astype(np.float32))
            continue
        blocks = random.integers(256, size=(shape[0], shape[1] // 256, 144), dtype=np.uint8)
        # A block's scale and offset, chosen for a mean near 0 and a deviation near 0.02.
        blocks[..., :4] = np.array([7e-5, 7.5 * 7e-5], np.float16).view(np.uint8)
        rows = blocks.reshape(shape[0], -1)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").rename(path)
