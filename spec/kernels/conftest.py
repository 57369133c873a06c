import pytest

from transformer_spec.calling.kernel_search import find_kernel
from transformer_spec.impl.modern.tiled import tiled_attention


@pytest.fixture(scope="session")
def kernel():
    return find_kernel(tiled_attention)
