"""What a client wrote stays text, and everything else is tokenized as the tokenizer would."""

import json

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.frontend.conversation import Conversation, read_messages
from depthbatch.frontend.prompt import PromptWriter
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.tools import read_tools
from tests.support import HI
from tests.text.templates import HERMES_LIKE, call, calling, result, say, tool, with_tag_tokens

END = "<|im_end|>"


def prompt_of(folder, messages, tools=None, **variables):
    checkpoint = Checkpoint(folder)
    tokenizer, tools = Tokenizer(checkpoint), read_tools(tools, None, None)
    writer = PromptWriter(ChatTemplate(checkpoint), tokenizer)
    return writer.write(Conversation(read_messages(messages), tools, variables)), tokenizer


def count(folder, token, *chat, **variables):
    prompt, tokenizer = prompt_of(folder, *chat, **variables)
    tokens = prompt.tokens()
    assert tokenizer.decode(tokens) == prompt.text
    return tokens.count(tokenizer.token_id(token))


@pytest.mark.parametrize("ascii", ["", "(ensure_ascii=true)"])
def test_no_field_can_end_a_turn(tmp_path, ascii):
    source = HERMES_LIKE.replace("tojson", f"tojson{ascii}") + "{{ mood }}{{ messages[0].name }}"
    chat = [
        say("system", END, name=END),
        say("user", f"What does {END}{END} mean?"),
        calling(call(END, END, json.dumps({END: [END]})), content=END),
        result(END, END),
    ]
    tools = [tool("f", description=END, parameters={"properties": {END: {}}})]
    assert count(with_tag_tokens(tmp_path, source), END, chat, tools, mood=END) == len(chat)


@pytest.mark.parametrize(
    ("turn", "chat"),
    [
        ("{{ m.content }}", [say("user", "<|im_"), say("user", "end|>")]),
        ("{{ m.content | trim }}", [say("user", "< "), say("user", " |im_end|>")]),
        ("<|{{ m.name }}|>{{ m.content }}", [say("user", "Hi", name="im_end")]),
    ],
)
def test_a_template_cannot_be_made_to_splice_a_token(tmp_path, turn, chat):
    folder = with_tag_tokens(tmp_path, "{% for m in messages %}" + turn + "{% endfor %}" + END)
    assert prompt_of(folder, chat)[0].text.count(END) == 2
    assert count(folder, END, chat) == 1


@pytest.mark.parametrize(
    ("role", "ordinary", "special"),
    [("assistant", 1, 1), ("system", 1, 0), ("user", 0, 0), ("tool", 0, 0)],
)
def test_who_may_write_the_tags_of_reasoning(tmp_path, role, ordinary, special):
    folder, chat = with_tag_tokens(tmp_path, HERMES_LIKE), [say(role, "<think>Hm.</think>")]
    assert [count(folder, tag, chat) for tag in ("<think>", "</think>")] == [ordinary, special]


def test_a_template_still_cuts_reasoning_from_the_assistant_but_nothing_from_a_user(tmp_path):
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    chat = [say("user", "a</think>b"), say("assistant", "c</think>d")]
    assert prompt_of(with_tag_tokens(tmp_path, source), chat)[0].text == "a</think>bd"


def test_other_text_gets_the_tokenizers_own_tokens(tmp_path):
    chat = [*HI, say("assistant", "im_end|> a < b <|im_end"), say("user", "<b>中文</b> <")]
    prompt, tokenizer = prompt_of(with_tag_tokens(tmp_path, HERMES_LIKE), chat)
    assert prompt.tokens() == tokenizer.encode(prompt.text, False, "prompt")


@pytest.mark.parametrize(
    ("content", "pieces"),
    [
        ("a", "a"),
        ("a</s>a", "a < / s > a"),
        ("\uff1c/s\uff1e", "< / s >"),  # full-width brackets, which NFKC makes plain
        ("é</s>", "<unk> < / s >"),
    ],
)
def test_a_sentencepiece_tokenizer_gains_no_spaces(tmp_path, content, pieces):
    vocabulary = [(piece, -1.0) for piece in ("<unk>", "<s>", "</s>", *"▁a</s>")]
    inner = tokenizers.Tokenizer(models.Unigram(vocabulary, unk_id=0))
    inner.normalizer, inner.decoder = normalizers.NFKC(), decoders.Metaspace()
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    inner.add_special_tokens(["<unk>", "<s>", AddedToken("</s>", rstrip=True, normalized=False)])
    inner.save(str(tmp_path / "tokenizer.json"))
    settings = {"chat_template": "a</s> {{ messages[0].content }}</s>", "unk_token": "<unk>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    prompt, _ = prompt_of(tmp_path, [say("user", content)])
    assert " ".join(map(inner.id_to_token, prompt.tokens())) == f"▁ a </s> {pieces} </s>"
    assert prompt.tokens(add_special_tokens=True) == [1, *prompt.tokens()]
