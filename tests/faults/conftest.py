import pytest

from tests.server.running import serving
from tests.support import GOLDEN

SECRET = "correct-horse"
# Tests look inside the front through /inside, and hold a prompt in its thread with `held`.
_PATCH = """
import collections, gc, threading
from depthbatch.server import allowance, run
from depthbatch.frontend.tokenizer import Tokenizer

def make_app(service, make_app=run.make_app):
    app = make_app(service)

    @app.get("/inside", include_in_schema=False)
    async def inside(release: bool = False):
        gc.collect()
        kinds = collections.Counter(type(each).__name__ for each in gc.get_objects())
        if release:
            released.set()
        return {"paths": app.openapi()["paths"], "objects": kinds, "held": held.is_set()}

    @app.post("/inside/{failed_starts}", include_in_schema=False)
    async def pretend(failed_starts: int):
        engine = service.dispatcher.engine
        engine.failed_starts, engine.failure = failed_starts, "down" if failed_starts else None

    return app

def encode(self, text, *others, encode=Tokenizer.encode):
    if text.startswith("held"):
        held.set()
        released.wait(60)
    return encode(self, text, *others)

held, released = threading.Event(), threading.Event()
run.make_app, Tokenizer.encode, allowance.MAX_HELD_BYTES = make_app, encode, 1 << 20"""


@pytest.fixture(scope="session")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="session")
def tiny(state):
    # With the newline that a secret often has when it comes from a file.
    flags = "--api-key", f"{SECRET}\n", "--served-model-name", "tiny", "--max-model-len", "400"
    with serving(GOLDEN / "ouro", *flags, "--state-dir", state, "--log-text", patch=_PATCH) as tiny:
        tiny.secret = tiny.openai.api_key = SECRET
        tiny.http.headers["authorization"] = f"Bearer {SECRET}"
        yield tiny
