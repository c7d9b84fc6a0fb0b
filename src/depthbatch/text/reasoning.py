"""Parts a thinking model's reasoning from its answer."""

import enum

from depthbatch.text.tags import TagFinder

THINK, END_THINK = "<think>", "</think>"


class Thinking(enum.Enum):
    OFF = enum.auto()
    POSSIBLE = enum.auto()  # the reply may open with the tag
    BEGUN = enum.auto()  # the prompt ends with it

    @classmethod
    def after(cls, prompt: str, model_thinks: bool) -> "Thinking":
        end = prompt.rstrip()
        if end.endswith(THINK):
            return cls.BEGUN
        return cls.POSSIBLE if model_thinks and not end.endswith(END_THINK) else cls.OFF


class ReasoningReader:
    """The tags and the whitespace around them belong to neither part."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._opening = ""
        self._end = TagFinder(END_THINK)
        self.has_thought = self._after_tag = thinking is Thinking.BEGUN

    @property
    def is_at_answer(self) -> bool:
        return self._thinking is Thinking.OFF

    def feed(self, text: str, last: bool = False) -> tuple[str, str]:
        """What is new of the reasoning and of the answer."""
        reasoning = ""
        if self._thinking is Thinking.POSSIBLE:
            text, self._opening = self._opening + text, ""
            start = text.lstrip()
            if start.startswith(THINK):
                self._thinking, text = Thinking.BEGUN, start[len(THINK) :]
                self.has_thought = self._after_tag = True
            elif THINK.startswith(start) and not last:
                self._opening = text
                return "", ""
            else:
                self._thinking = Thinking.OFF
        if self._thinking is Thinking.BEGUN:
            reasoning, answer = self._end.feed(self._trimmed(text))
            if answer is None:
                return reasoning + (self._end.flush() if last else ""), ""
            self._thinking, self._after_tag, text = Thinking.OFF, True, answer
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text
