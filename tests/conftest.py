import pytest


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """No test's server writes to the user's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
