"""What config.json says of quantized weights. `weights/methods.py` reads the tensors."""

from depthbatch.models.config import Config
from depthbatch.weights.methods import Method

_COMPRESSED_FORMATS = (
    "dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip
_MODELOPT_BITS = {"NVFP4": 4, "W4A16_NVFP4": 4, "FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8}


def read_method(config: Config) -> Method:
    """Refuses what is not implemented, before any weight is fetched."""
    section = config.section("quantization_config")
    if not section.values:
        return Method()
    readers = {
        "awq": _awq,
        "gptq": _gptq,
        "compressed-tensors": _compressed_tensors,
        "fp8": _fp8,
        "fbgemm_fp8": _fp8,
        "mxfp4": lambda _: Method("mxfp4", 4),
        "modelopt": _modelopt,
    }
    name = section.get("quant_method", "modelopt" if section.get("quant_algo") else None)
    if (read := readers.get(str(name).lower())) is None:
        section.refuse("quant_method", f"; these are: {', '.join(readers)}")
    return read(section)


def _group(section: Config) -> int:
    """-1 stands for a whole row."""
    return max(0, section.count("group_size", -1, least=-1))


def _awq(section: Config) -> Method:
    section.only("bits", 4)
    section.only("zero_point", True)
    for key in ("version", "format", "checkpoint_format"):
        section.only(key, "gemm", "GEMM")
    return Method("awq", 4, _group(section))


def _gptq(section: Config) -> Method:
    key = "checkpoint_format" if section.get("checkpoint_format") else "format"
    section.only(key, "gptq", "gptq_v2")
    section.only("bits", 2, 3, 4, 8)
    section.only("pack_dtype", "int32")
    section.unset("is_marlin_format", "rotation", "adapter")
    is_first = section.get(key, "gptq") == "gptq"
    return Method("gptq", section.count("bits"), _group(section), zeros_less_one=is_first)


def _fp8(section: Config) -> Method:
    section.only("fmt", "e4m3")
    return Method("fp8", 8, *_block(section, "weight_block_size"))


def _block(section: Config, key: str) -> tuple[int, int]:
    """Its inputs and its rows."""
    rows, inputs = section.numbers(key, 2) if section.get(key) else (0, 0)
    if min(rows, inputs) < 0:
        section.invalid(key, "two positive numbers")
    return int(inputs), int(rows)


def _compressed_tensors(section: Config) -> Method:
    section.only("format", *_COMPRESSED_FORMATS)
    section.only("quantization_status", "compressed", "frozen")
    section.unset("transform_config")
    section.section("sparsity_config").only("format", "dense")
    groups, method = section.section("config_groups"), Method("compressed-tensors", 16)
    for scheme in map(groups.section, groups.values):
        scheme.only("format", *_COMPRESSED_FORMATS)
        weights = scheme.section("weights")
        inputs, rows = _block(weights, "block_structure")
        bits = min(method.bits, weights.count("num_bits", 16))
        group = inputs or _group(weights) or method.group
        method = Method(method.name, bits, group, rows or method.block_rows)
    return method


def _modelopt(section: Config) -> Method:
    section.only("quant_algo", *_MODELOPT_BITS)
    return Method("modelopt", _MODELOPT_BITS[section.get("quant_algo", "NVFP4")])
