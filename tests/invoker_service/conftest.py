import pytest

from tests.support.invoker_client import InvokerHarness


@pytest.fixture
async def invoker():
    invoker = InvokerHarness()
    yield invoker
    await invoker.service.close()
