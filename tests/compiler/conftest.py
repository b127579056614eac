import pytest


@pytest.fixture(scope="session", autouse=True)
def empty_cache(tmp_path_factory):
    """Compiled code comes from this run, and not from the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPSEM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
