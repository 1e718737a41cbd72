"""Detects the loss of a caller's state on an upstream, so that its next call can report it."""

import math
import os

from invoker_service.context import CallContext, Clock
from mesh_core.model.outcome import Failure, Outcome, Reason, add_warning


class StateTracker:
    """One per upstream. It outlives backends, since a config change also replaces sessions."""

    def __init__(self, upstream: str, clock: Clock) -> None:
        self._clock = clock
        self._message = (
            f"Upstream {upstream!r} has lost the state of this caller's earlier calls, because its"
            " session or process was replaced."
        )
        # By principal id: the session id or address that stores the caller's state.
        self._state_owners: dict[str, str] = {}
        # By principal id: when its latest reset was reported. Infinity until then.
        self.resets: dict[str, float] = {}
        self._state_ids: dict[str, str] = {}
        # By principal id: the `state_id` and `stream_id` of its latest move to this invoker.
        self._moves: dict[str, tuple[str, int]] = {}
        # By principal id: the `state_id` that other invokers can read. Empty if there is none.
        self.published_ids: dict[str, str] = {}

    def is_published(self, caller: str) -> bool:
        return self.published_ids.get(caller, "") == self._state_ids.get(caller)

    def get_state_id(self, caller: str) -> str:
        if caller not in self._state_ids:
            self._state_ids[caller] = os.urandom(8).hex()
        return self._state_ids[caller]

    def record_move(self, caller: str, state_id: str, stream_id: int) -> None:
        """Several bridges may report the same `state_id`. Only the first `stream_id` resets it."""
        known_state_id, first_stream_id = self._moves.get(caller, (None, None))
        if state_id != known_state_id:
            self._moves[caller] = state_id, stream_id
            self._state_ids.pop(caller, None)
        elif stream_id != first_stream_id:
            return
        self.record_reset(caller)

    def is_tracked(self, caller: str) -> bool:
        """Whether the upstream stores, or has stored, state for `caller` through this invoker."""
        return caller in self._state_owners or caller in self.resets

    def record_reset(self, caller: str) -> None:
        self._state_owners.pop(caller, None)
        self.resets[caller] = math.inf

    def check_call(self, context: CallContext, state_owner: str, stateful: bool) -> Failure | None:
        """Call just before sending. `state_owner` identifies the session, or is empty if none."""
        caller = context.call.principal.id
        if self._state_owners.get(caller, state_owner) != state_owner:
            self.record_reset(caller)
        if stateful and self._is_affected(context):
            self._mark_reported(caller)
            message, details = f"{self._message} This call was not sent.", {"state_reset": True}
            steps = ("Repeat the calls that set up that state, then this one.",)
            # An automatic retry would run against the wrong state.
            return Failure(
                Reason.UNAVAILABLE, message, next_steps=steps, retriable=False, details=details
            )
        if state_owner:
            self._state_owners[caller] = state_owner
        return None

    def annotate_outcome(self, context: CallContext, outcome: Outcome, stateful: bool) -> Outcome:
        """Adds a warning, unless the reset was reported before the call started."""
        is_rejection = isinstance(outcome, Failure) and "state_reset" in (outcome.details or ())
        if is_rejection or not self._is_affected(context):
            return outcome
        if not stateful:
            self._mark_reported(context.call.principal.id)
        return add_warning(outcome, f"{self._message} Recreate the state if this call needs it.")

    def _is_affected(self, context: CallContext) -> bool:
        return context.started_at < self.resets.get(context.call.principal.id, -math.inf)

    def _mark_reported(self, caller: str) -> None:
        self.resets[caller] = min(self.resets[caller], self._clock())
