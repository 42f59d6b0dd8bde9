import pytest

from workbench.models.data import sampling


@pytest.fixture(scope="session", autouse=True)
def text_cache_directory(tmp_path_factory):
    """Redirect the cache of sampled text to a temporary directory."""
    directory = tmp_path_factory.mktemp("text")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "get_text_cache_directory", lambda: directory)
        yield directory
