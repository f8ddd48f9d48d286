import pytest

from tests.tools.quantize.samples import save_wide


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Qwen3's GGUF keeps its rows in Hugging Face's order."""
    folder = tmp_path_factory.mktemp("wide")
    return folder, save_wide(folder, "qwen3")
