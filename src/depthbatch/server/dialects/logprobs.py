"""Tokens and their logprobs as OpenAI's formats write them."""

from depthbatch.core.results import TokenLogprob
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.server.wire import Json


def spelling(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def describe(tokenizer: Tokenizer, entry: TokenLogprob) -> Json:
    def item(token: int, logprob: float | None) -> Json:
        data = list(tokenizer.token_bytes(token))
        return {"token": spelling(tokenizer, token), "logprob": logprob, "bytes": data}

    top = [item(*pair) for pair in entry.top.items()]
    return item(entry.token_id, entry.logprob) | {"top_logprobs": top}
