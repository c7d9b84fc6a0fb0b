"""Separates a thinking model's reasoning from its answer."""

import enum

from depthbatch.frontend.stops import TagFinder

THINK, END_THINK = "<think>", "</think>"


class Thinking(enum.Enum):
    OFF = enum.auto()
    POSSIBLE = enum.auto()  # the reply may open with the tag
    BEGUN = enum.auto()  # the prompt has opened it

    @classmethod
    def after(cls, prompt: str, model_thinks: bool, continued: str = "") -> "Thinking":
        """`continued` is the start of the reply, if the prompt ends with that."""
        if begun := continued.strip():
            is_thinking = model_thinks and begun.startswith(THINK) and END_THINK not in begun
            return cls.BEGUN if is_thinking else cls.OFF
        end = prompt.rstrip()
        if end.endswith(THINK):
            return cls.BEGUN
        return cls.POSSIBLE if model_thinks and not end.endswith(END_THINK) else cls.OFF


class ReasoningReader:
    """The tags and the whitespace around them belong to neither part."""

    def __init__(self, thinking: Thinking, continues: bool = False) -> None:
        self.thinking = thinking
        self._opening = ""
        self._end = TagFinder(END_THINK)
        self.has_thought = thinking is Thinking.BEGUN
        self._after_tag = self.has_thought and not continues

    def feed(self, text: str, last: bool = False) -> tuple[str, str]:
        """What is new of the reasoning and of the answer."""
        reasoning = ""
        if self.thinking is Thinking.POSSIBLE:
            text, self._opening = self._opening + text, ""
            start = text.lstrip()
            if start.startswith(THINK):
                self.thinking, text = Thinking.BEGUN, start[len(THINK) :]
                self.has_thought = self._after_tag = True
            elif THINK.startswith(start) and not last:
                self._opening = text
                return "", ""
            else:
                self.thinking = Thinking.OFF
        if self.thinking is Thinking.BEGUN:
            reasoning, answer = self._end.feed(self._trimmed(text))
            if answer is None:
                return reasoning + (self._end.flush() if last else ""), ""
            self.thinking, self._after_tag, text = Thinking.OFF, True, answer
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text
