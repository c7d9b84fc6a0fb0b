"""An inference server for language models. These names are all of the Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from depthbatch.llm import LLM
    from depthbatch.params import SamplingParams
    from depthbatch.results import CompletionOutput, RequestOutput

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams"]

_HOMES = {
    "LLM": "llm",
    "SamplingParams": "params",
    "CompletionOutput": "results",
    "RequestOutput": "results",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the command line and the HTTP process never load torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
