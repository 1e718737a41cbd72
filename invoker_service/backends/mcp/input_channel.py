"""The input requests that a handshake-based upstream has sent for one call."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from invoker_service.context import CallContext
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.model.principal import ANONYMOUS

type RequestId = int | str


def is_one_caller(calls: Iterable[CallContext]) -> bool:
    """Unrelated clients share the anonymous principal, so it does not identify a caller."""
    principal_ids = {context.call.principal.id for context in calls}
    return len(principal_ids) == 1 and ANONYMOUS.id not in principal_ids


class PendingRequest(NamedTuple):
    # The upstream's JSON-RPC id.
    id: RequestId
    # `method` and `params`.
    body: JsonObject


@dataclass(slots=True, eq=False)
class InputChannel:
    context: CallContext
    # The unanswered requests, by a key that is unique in the call.
    requests: dict[str, PendingRequest] = field(default_factory=dict)
    # Set when `requests` changes, and when the call ends.
    change_event: asyncio.Event = field(default_factory=asyncio.Event)
    # Done once the upstream waits for none of `round_keys`, which the caller is answering.
    withdrawal: asyncio.Future[None] | None = None
    round_keys: frozenset[str] = frozenset()
    # The caller has left, so further requests are refused.
    is_abandoned: bool = False
    # Set if the upstream runs the call as a task, whose requests then name it.
    task_id: str = ""
    _request_count: int = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self.requests)

    def add_request(self, request: PendingRequest) -> None:
        self._request_count += 1
        self.requests[f"input-{self._request_count}"] = request
        self.change_event.set()

    def withdraw_request(self, request_id: object) -> None:
        self.requests = {key: each for key, each in self.requests.items() if each.id != request_id}
        if self.round_keys.isdisjoint(self.requests):
            self.end_round()

    def start_round(self) -> asyncio.Future[None]:
        """Returns the `withdrawal` of the requests that are unanswered now."""
        self.round_keys = frozenset(self.requests)
        self.withdrawal = asyncio.get_running_loop().create_future()
        return self.withdrawal

    def end_round(self) -> None:
        if self.withdrawal and not self.withdrawal.done():
            self.withdrawal.set_result(None)
