import pytest

from support import ops
from support.training import Project


@pytest.fixture(autouse=True)
def seeded(request):
    ops.reseed(request.node.name)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
