from dataclasses import dataclass

from invoker_service.backends.base import LocalTool
from invoker_service.backends.python import PythonBackend, ToolImplementation

SECRET = "sk-4f9a81c7d2e6"


@dataclass
class Request:
    url: str


class FailingTool(ToolImplementation):
    is_async = False

    def run(self, arguments, call, stream):
        return {"status": "error", "error": Request(f"https://api.example/?key={SECRET}")}

    def get_secrets(self):
        return [SECRET]


async def test_secret_inside_an_object_of_an_error_value_is_redacted(invoker):
    tool = LocalTool({"name": "t", "type": "T"}, PythonBackend(FailingTool()), blocking=True)
    invoker.service.update_overlay(local=[tool])

    failure = await invoker.call("t")

    assert SECRET not in repr(failure)
    assert "key=***" in failure.message
    assert b"key=***" in failure.result.json
