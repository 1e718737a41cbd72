import json
import textwrap

import pytest

from mesh_config import read_configs
from registry_service.service import RegistryService


@pytest.fixture
def project_directory(tmp_path):
    (tmp_path / "project").mkdir()
    return (tmp_path / "project").resolve()


@pytest.fixture
def load_config(project_directory):
    """Returns a function that writes a string, bytes or JSON value to a file and parses it."""

    def load_config(content, name=None, **options):
        path = project_directory / (
            name or ("mesh.yaml" if isinstance(content, str | bytes) else "in.json")
        )
        if not isinstance(content, bytes):
            text = textwrap.dedent(content) if isinstance(content, str) else json.dumps(content)
            content = text.encode()
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        return read_configs([path], **options)

    return load_config


@pytest.fixture
async def registry():
    service = RegistryService()
    yield service
    await service.close()
