import pytest

from support import ops


@pytest.fixture(autouse=True)
def seeded(request):
    ops.reseed(request.node.name)
