"""A caller that answers input requests, on top of `InvokerHarness`."""

import json
from dataclasses import dataclass, field

from invoker_service.backends.base import ALL_INPUT_CAPABILITIES
from mesh_core.model.input_requests import CallerInput, InputRequired
from mesh_core.model.principal import LOCAL, Principal, Role
from tests.support.invoker_client import decode_result

ALICE = Principal("alice", Role.CALLER, id="alice")
BOB = Principal("bob", Role.CALLER, id="bob")
ELICITATION_ONLY = {"elicitation": {}}


def build_acceptance(value):
    return {"action": "accept", "content": {"value": value}}


def build_elicitation(message="Continue?"):
    return {"method": "elicitation/create", "params": {"message": message}}


def decode_text(outcome):
    return decode_result(outcome)["content"][0]["text"]


def decode_value(outcome):
    return json.loads(decode_text(outcome))


def list_messages(outcome):
    assert isinstance(outcome, InputRequired), outcome
    return [request["params"]["message"] for request in outcome.requests.values()]


@dataclass
class InputCaller:
    """Sends the requests of one call."""

    invoker: object
    tool: str
    arguments: dict = field(default_factory=dict)
    capabilities: dict = field(default_factory=ELICITATION_ONLY.copy)
    principal: Principal = LOCAL

    @classmethod
    def with_all_capabilities(cls, invoker, tool, **arguments):
        return cls(invoker, tool, arguments, ALL_INPUT_CAPABILITIES)

    async def send(self, state="", responses=None, **options):
        caller_input = CallerInput(self.capabilities, state, responses)
        return await self.invoker.call(
            self.tool, self.arguments, principal=self.principal, input=caller_input, **options
        )

    async def respond(self, pending, response):
        """Gives `response` to each request of `pending`."""
        assert isinstance(pending, InputRequired), pending
        return await self.send(pending.state, dict.fromkeys(pending.requests, response))

    async def wait_without_response(self, pending):
        """Returns the next outcome, after the empty round that may announce a withdrawal."""
        outcome = await self.send(pending.state)
        is_empty_round = isinstance(outcome, InputRequired) and not outcome.requests
        return await self.send(outcome.state, {}) if is_empty_round else outcome

    async def run(self, response):
        """Starts the call, which must request input once."""
        return await self.respond(await self.send(), response)
