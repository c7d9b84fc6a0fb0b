"""An inference server for language models. These names are all of the Python API."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from depthbatch.core.params import SamplingParams
    from depthbatch.core.results import CompletionOutput, RequestOutput
    from depthbatch.frontend.llm import LLM

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams"]

_HOMES = {
    "LLM": "frontend.llm",
    "SamplingParams": "core.params",
    "CompletionOutput": "core.results",
    "RequestOutput": "core.results",
}
# Users' programs and pickles may name these modules where they first were.
_MOVED = {
    "depthbatch.errors": "core.errors",
    "depthbatch.llm": "frontend.llm",
    "depthbatch.params": "core.params",
    "depthbatch.results": "core.results",
    "depthbatch.timeline": "observe",
    "depthbatch.timeline.timings": "core.timings",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the command line and the HTTP process never load the engine.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


class _MovedModules:
    """An import hook that gives a moved module for its former name."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(f"{__name__}.{_MOVED[name]}")


sys.meta_path.append(_MovedModules())
