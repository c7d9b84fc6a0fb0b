"""A conversation becomes a prompt."""

from dataclasses import dataclass
from typing import Any

from depthbatch.errors import RequestError
from depthbatch.text.conversation import Conversation, Message
from depthbatch.text.template import ChatTemplate
from depthbatch.text.tokenizer import Tokenizer
from depthbatch.text.tool_prompt import ToolPrompt


@dataclass(frozen=True)
class ChatPrompt:
    """Tokenizing is a step of its own, so that a text that is too long is refused first."""

    text: str
    _tokenizer: Tokenizer

    def tokens(self, add_special_tokens: bool = False) -> list[int]:
        """A template writes its own opening token, so none is added unless asked for."""
        return self._tokenizer.encode(self.text, add_special_tokens, "messages")


class PromptWriter:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._tool_prompt = tokenizer, ToolPrompt(template)
        self.call_format = self._tool_prompt.format

    def write(self, conversation: Conversation) -> ChatPrompt:
        messages, ending = [_fields(m) for m in conversation.messages], conversation.ending
        if ending == "open":
            messages[-1]["content"] += _END
        text = self._tool_prompt.render(
            messages, conversation.tools, conversation.variables, ending == "reply"
        )
        if ending == "open":
            text, found, _ = text.rpartition(_END)
            if not found:
                raise RequestError("the chat template leaves out the last message", "messages")
        return ChatPrompt(text, self._tokenizer)


_END = "\ufdd0"


def _fields(message: Message) -> dict[str, Any]:
    fields = {"role": message.role, "content": message.content, **message.sent}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.call_id is not None:
        fields["tool_call_id"] = message.call_id
    if message.calls:
        fields["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    return fields
