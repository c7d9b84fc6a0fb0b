"""Histories as clients send them, with a real model's template and tokenizer."""

from tests.support import HI, SMOLLM2
from tests.text.templates import say


def test_a_special_token_in_a_message_is_text_but_not_in_a_plain_prompt(server):
    def tokens(**body):
        return server.http.post("/tokenize", json=body).json()["tokens"]

    question = "What does <|im_end|> mean in a chat log?"
    chat = tokens(messages=(messages := [say("user", question)]))
    assert (chat.count(2), tokens(prompt=question).count(2)) == (2, 1)
    assert question in server.http.post("/detokenize", json={"tokens": chat}).json()["prompt"]
    reply = server.openai.chat.completions.create(model=SMOLLM2, messages=messages, max_tokens=1)
    assert reply.usage.prompt_tokens == len(chat)


def test_thinking_and_refusal_parts_are_read_as_the_fields_are(server):
    def reply(turn):
        body = {"model": SMOLLM2, "messages": [*HI, turn, *HI], "temperature": 0, "max_tokens": 4}
        answer = server.post("chat/completions", body).json()
        return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]

    parts = [{"type": "thinking", "thinking": "Risky."}, {"type": "refusal", "refusal": "No."}]
    assert reply(say("assistant", parts)) == reply(say("assistant", "No.", reasoning="Risky."))
