"""The conformance suite's stateless fixtures that return an `input_required` result."""

import secrets

from tests.support.conformance.content import build_text_block
from tests.support.upstream import Result, RpcError, current_request

PROMPT_NAME = "test_input_required_result_prompt"
ROOTS_REQUEST = {"method": "roots/list", "params": {}}


def build_elicitation_request(field, json_type="string"):
    schema = {"type": "object", "properties": {field: {"type": json_type}}, "required": [field]}
    params = {"message": f"Enter {field}.", "requestedSchema": schema}
    return {"method": "elicitation/create", "params": params}


def build_sampling_request(text):
    params = {"messages": [{"role": "user", "content": build_text_block(text)}], "maxTokens": 100}
    return {"method": "sampling/createMessage", "params": params}


def get_client_capabilities():
    return current_request().meta.get("io.modelcontextprotocol/clientCapabilities", {})


def build_capability_error(**capabilities):
    return RpcError(-32021, "A capability is missing.", {"requiredCapabilities": capabilities})


class InputSequence:
    """Requests `rounds` in order. Each is a dict of input requests by key."""

    def __init__(self, *rounds, has_state=True):
        self._rounds, self._has_state = rounds, has_state
        self._indexes_by_state = {None: 0}

    def get_next_result(self):
        """Returns the `input_required` result for the current request, or None at the end."""
        params = current_request().params
        if (index := self._indexes_by_state.get(params.get("requestState"))) is None:
            raise RpcError(-32602, "The requestState is unknown.")
        responses = params.get("inputResponses") or {}
        if all(isinstance(responses.get(key), dict) for key in self._rounds[index]):
            index += 1
        if index == len(self._rounds):
            return None
        result = {"resultType": "input_required", "inputRequests": self._rounds[index]}
        if self._has_state:
            result["requestState"] = state = secrets.token_hex(8)
            self._indexes_by_state[state] = index
        return result


def add_input_required_fixtures(upstream):
    """Returns the set to which each fixture adds its name once it has all its responses."""
    completed_names = set()

    def add_tool(name, *rounds, **options):
        sequence = InputSequence(*rounds, **options)

        async def request_input():
            if result := sequence.get_next_result():
                return Result(result)
            completed_names.add(name)
            return f"state-ok: {current_request().params['inputResponses']}"

        upstream.add_tool(request_input, name=name)

    prefix = "test_input_required_result"
    name_round = {"user_name": build_elicitation_request("name")}
    confirmation_round = {"confirm": build_elicitation_request("ok", "boolean")}
    sampling_round = {"capital_question": build_sampling_request("Name the capital of France.")}
    roots_round = {"client_roots": ROOTS_REQUEST}
    add_tool("test_streaming_elicitation", name_round, has_state=False)
    add_tool(f"{prefix}_elicitation", name_round, has_state=False)
    add_tool(f"{prefix}_sampling", sampling_round, has_state=False)
    add_tool(f"{prefix}_list_roots", roots_round, has_state=False)
    add_tool(f"{prefix}_request_state", confirmation_round)
    add_tool(f"{prefix}_tampered_state", confirmation_round)
    add_tool(f"{prefix}_multiple_inputs", name_round | sampling_round | roots_round)
    add_tool(f"{prefix}_multi_round", name_round, {"color": build_elicitation_request("color")})

    @upstream.add_tool(name=f"{prefix}_capabilities")
    async def request_declared_input():
        capabilities = get_client_capabilities()
        rounds = {"elicitation": name_round, "sampling": sampling_round, "roots": roots_round}
        requests = {}
        for name in rounds.keys() & capabilities.keys():
            requests |= rounds[name]
        return Result({"resultType": "input_required", "inputRequests": requests})

    @upstream.add_tool
    async def test_missing_capability():
        if "sampling" not in get_client_capabilities():
            raise build_capability_error(sampling={})
        return "The client declared sampling."

    _add_prompt(upstream, completed_names)
    return completed_names


def _add_prompt(upstream, completed_names):
    get_static_prompt = upstream.handlers["prompts/get"]
    sequence = InputSequence({"user_context": build_elicitation_request("context")})

    async def get_prompt(params):
        if params["name"] == PROMPT_NAME:
            if result := sequence.get_next_result():
                return result
            completed_names.add(PROMPT_NAME)
        return await get_static_prompt(params)

    upstream.prompts.append({"name": PROMPT_NAME, "description": "Requests its context."})
    upstream.handlers["prompts/get"] = get_prompt
