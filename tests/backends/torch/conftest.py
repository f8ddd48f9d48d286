import functools

import pytest

from tests.backends.torch.staging import mixed_traffic, open_native
from tests.models.families import SMALL
from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """From a family's name, a folder and the native back end's logits for `mixed_traffic`."""

    @functools.cache
    def build(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        save_tiny(folder, model_type, **SMALL[model_type])
        return folder, mixed_traffic(open_native(folder))

    return build
