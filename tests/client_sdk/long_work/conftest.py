import pytest

from tests.support.processes import Processes
from tests.support.question_mesh import start_question_mesh
from tooluniverse import ToolUniverse


@pytest.fixture(scope="session")
def question_mesh(tmp_path_factory):
    directory = tmp_path_factory.mktemp("questions")
    with Processes(directory) as processes:
        yield start_question_mesh(processes, directory)


@pytest.fixture
def client(question_mesh):
    with ToolUniverse(mesh=question_mesh.address) as universe:
        yield universe


@pytest.fixture
def name(request):
    """A key for the server's events and gates that no other test uses."""
    return request.node.name
