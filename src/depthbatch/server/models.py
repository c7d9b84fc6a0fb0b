"""The models that a server has, and which of them a request is for."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from depthbatch.core.encoding import Task, can_do, wrong_model
from depthbatch.core.errors import RequestError
from depthbatch.frontend.encoding import EncoderIntake
from depthbatch.frontend.intake import Intake
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    index: int
    names: Sequence[str]
    intake: Intake | EncoderIntake
    template: ChatTemplate

    @property
    def name(self) -> str:
        """The one that replies and records carry."""
        return self.names[0]

    @property
    def task(self) -> Task:
        return "generate" if isinstance(self.intake, Intake) else self.intake.info.task

    @property
    def tokenizer(self) -> Tokenizer:
        intake = self.intake
        return intake.tokenizer if isinstance(intake, Intake) else intake.tokenizer.plain


class Models:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.all = models
        self.by_name = {name: model for model in models for name in model.names}

    def usual(self, task: Task = "generate") -> ServedModel:
        """The first that is made for a task, or else that can do it, or else the first of all."""
        return min(self.all, key=lambda model: (model.task != task, not can_do(model.task, task)))

    def named(self, name: str | None, task: Task = "generate") -> tuple[ServedModel, str | None]:
        """A model, and the workload that follows its name after a colon."""
        if not name:
            return self.usual(task), None
        if name in self.by_name:
            return self.by_name[name], None
        model, _, workload = name.rpartition(":")
        if model not in self.by_name:
            known = ", ".join(repr(each.name) for each in self.all)
            message = f"there is no model {reprlib.repr(name)}; this server has {known}"
            raise RequestError(message, "model", "model_not_found", 404)
        return self.by_name[model], workload

    def require(self, model: ServedModel, task: Task) -> None:
        if not can_do(model.task, task):
            other = self.usual(task)
            advice = f"use {other.name}" if can_do(other.task, task) else "no model here can"
            raise wrong_model(model.name, model.task, task, f": {advice}")

    def generator(self) -> Intake:
        self.require(model := self.usual(), "generate")
        assert isinstance(model.intake, Intake)
        return model.intake
