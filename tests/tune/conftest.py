import pytest
import torch

from tests.tiny import save_tiny
from tests.tune.tasks import colours, write_lines


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """Threads only slow so small a model."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("base"), hidden_size=48, intermediate_size=64)
    return folder


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return write_lines(folder / "train.jsonl", colours(48)), write_lines(folder / "dev.jsonl", colours(18, start=48))
