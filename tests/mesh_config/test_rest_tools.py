"""Calls REST tools from config files through the whole pipeline."""

from mesh_config.apply import apply_bundle
from tests.support.recorder import Recorder
from tooluniverse import ToolUniverse


async def test_http_errors_fail_and_empty_or_text_responses_succeed(load_config, registry):
    with Recorder() as api:
        fields = {"endpoint": f"{api.url}/genes", "headers": {"X-Key": "marker-0123456789"}}
        config = {"name": "t", "type": "BaseRESTTool", "fields": fields, "settings": {"retries": 0}}
        await apply_bundle(registry, load_config([config]), remote=False)
        statuses = (401, 404, 500, 204, 200)
        for status in statuses:
            api.queue_response(b"" if status == 204 else b"saw marker-0123456789", status)
        with ToolUniverse() as tu:
            *errors, empty_result, text_result = [
                await tu.run_one_function_async({"name": "t"}) for _ in statuses
            ]
    assert [(error["status"], error["status_code"], error["detail"]) for error in errors] == [
        ("error", status, "saw ***") for status in statuses[:3]
    ]
    assert errors[0]["error_details"]["type"] == "ToolAuthError"
    assert (empty_result["status"], empty_result["data"], text_result["data"]) == (
        "success",
        "",
        "saw ***",
    )
    assert [request.headers["X-Key"] for request in api.requests] == ["marker-0123456789"] * 5
