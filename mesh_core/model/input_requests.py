"""Input requests: a running tool's elicitation, sampling and roots requests to its caller.

A call that needs input returns `InputRequired`, and stays on its invoker. The caller continues it
by sending the same request again, with the `state` and its responses in a `CallerInput`.
"""

import msgspec

from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.outcome import Failure, Outcome, Pending, Reason, Report

ELICITATION_METHOD = "elicitation/create"
CAPABILITY_BY_METHOD = {
    ELICITATION_METHOD: "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}

# MCP requests, each with `method` and optional `params`, by a key that is unique in their round.
type InputRequests = dict[str, JsonObject]
# MCP results, by the key of their request. A JSON-RPC error is `{"error": {"code", "message"}}`.
type InputResponses = dict[str, JsonObject]


class CallerInput(msgspec.Struct, frozen=True):
    """The input requests that a caller can answer, and its responses."""

    # The entries of MCP's client capabilities that are in `CAPABILITY_BY_METHOD`.
    capabilities: JsonObject = {}
    # `InputRequired.state`, to continue that call. Empty starts a call.
    state: str = ""
    # With `state`, requests without a response are returned again. None instead waits until they
    # are answered through `Invoker.answer_input`. If they are withdrawn first, the outcome is an
    # `InputRequired` with no requests. Without `state`, the responses go to the upstream.
    responses: InputResponses | None = None


class InputRequired(Pending, frozen=True, kw_only=True):
    """Returned only for a call with a `CallerInput` that has the required capabilities."""

    requests: InputRequests
    # Identifies the call and this round of requests, for the call's principal only.
    state: str


UNKNOWN_STATE_FAILURE = Failure(
    Reason.INVALID_ARGUMENTS,
    "No call is waiting for this input: it has expired, was already answered, or was lost in a "
    "restart. The tool may have run up to its input request.",
    next_steps=("Call the tool again without `requestState`.",),
    details={"code": -32602, "unknown_state": True},
    report=Report(),
)


def is_unknown_state(outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and outcome.details == UNKNOWN_STATE_FAILURE.details


def get_invoker_id(state: str) -> str:
    """Returns the id of the invoker process that issued `state`."""
    return state.partition(".")[0]
