"""The conformance suite's handshake-based tools that send a request to the client in mid-call."""

from tests.support.conformance.input_required import build_sampling_request
from tests.support.upstream import current_request

OPTIONS = ["option1", "option2", "option3"]
TITLED_OPTIONS = [{"const": f"value{number}", "title": f"Value {number}"} for number in (1, 2, 3)]
DEFAULT_PROPERTIES = {
    "name": {"type": "string", "default": "John Doe"},
    "age": {"type": "integer", "default": 30},
    "score": {"type": "number", "default": 95.5},
    "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
    "verified": {"type": "boolean", "default": True},
}
ENUM_PROPERTIES = {
    "untitledSingle": {"type": "string", "enum": OPTIONS},
    "titledSingle": {"type": "string", "oneOf": TITLED_OPTIONS},
    "legacyEnum": {"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
    "untitledMulti": {"type": "array", "items": {"type": "string", "enum": OPTIONS}},
    "titledMulti": {"type": "array", "items": {"anyOf": TITLED_OPTIONS}},
}


def add_server_request_fixtures(upstream):
    """Returns the dict in which each tool stores the client's JSON-RPC response, by tool name."""
    responses = {}

    async def request_input(method, params):
        request = current_request()
        responses[request.name] = await request.request_client(method, **params)
        return f"The client responded: {responses[request.name]}"

    async def request_form(message, properties):
        schema = {"type": "object", "properties": properties}
        params = {"message": message, "requestedSchema": schema}
        return await request_input("elicitation/create", params)

    @upstream.add_tool
    async def test_sampling(prompt: str):
        return await request_input(**build_sampling_request(prompt))

    @upstream.add_tool
    async def test_elicitation(message: str):
        properties = {"username": {"type": "string"}, "email": {"type": "string"}}
        return await request_form(message, properties)

    @upstream.add_tool
    async def test_elicitation_sep1034_defaults():
        return await request_form("Review the defaults.", DEFAULT_PROPERTIES)

    @upstream.add_tool
    async def test_elicitation_sep1330_enums():
        return await request_form("Select the options.", ENUM_PROPERTIES)

    return responses
