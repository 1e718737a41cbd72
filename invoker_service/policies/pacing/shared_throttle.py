"""Paces an endpoint's tools together, once several are rejected at the same time without a pause.

Their quota is then probably shared, and a probe for each tool would exhaust the retry budget.
Each tool is identified by its own `Throttle`.
"""

from invoker_service.context import Clock
from invoker_service.policies.pacing.throttle import FORGET_SECONDS, Throttle

_MIN_TOOLS = 2
_EVIDENCE_SECONDS = 1.0
# This many consecutive rejections of one tool, while others are accepted, show a separate quota.
_MAX_RUN_LENGTH = 6


class SharedThrottle:
    def __init__(self) -> None:
        self._throttle = Throttle()
        # By tool: when its latest rejection, its membership and its exclusion expire.
        self._rejections: dict[Throttle, float] = {}
        self._members: dict[Throttle, float] = {}
        self._exclusions: dict[Throttle, float] = {}
        # The tool that received the latest rejections, and the others' lead in acceptances since.
        self._run_owner: Throttle | None = None
        self._run_length = self._acceptance_lead = 0

    def select_throttle(self, own: Throttle, clock: Clock) -> Throttle:
        return self._throttle if own in self._members and self._members[own] > clock() else own

    def record_acceptance(self, own: Throttle) -> None:
        if own in self._members:
            self._acceptance_lead += -1 if own is self._run_owner else 1

    def record_rejection(self, own: Throttle, now: float) -> None:
        self._rejections, self._members, self._exclusions = (
            {tool: expiry for tool, expiry in expiries.items() if expiry > now}
            for expiries in (self._rejections, self._members, self._exclusions)
        )
        if self._members and self._throttle.has_random_rejections(now):
            # Separate quotas also look random together, so each tool is measured alone.
            for tool in list(self._members):
                self._exclude_member(tool, now)
            self._throttle = Throttle()
        if own in self._members and self._extend_run(own):
            self._exclude_member(own, now)
        if own in self._exclusions:
            return
        self._rejections[own] = now + _EVIDENCE_SECONDS
        if len(self._rejections) >= _MIN_TOOLS or own in self._members:
            for tool in self._rejections:
                if tool not in self._members:
                    self._throttle.history.merge(tool.history)
                    # Its stall would otherwise span the whole membership.
                    tool.reset()
                self._members[tool] = now + FORGET_SECONDS

    def remove_member(self, own: Throttle) -> None:
        self._members.pop(own, None)
        self._rejections.pop(own, None)

    def _exclude_member(self, own: Throttle, now: float) -> None:
        self._exclusions[own] = now + FORGET_SECONDS
        # Its own history has a gap, and too low a first estimate costs more than too high a one.
        own.history.merge(self._throttle.history)
        self.remove_member(own)

    def _extend_run(self, own: Throttle) -> bool:
        """Returns whether the run of rejections shows that `own` has its own quota."""
        if own is not self._run_owner:
            self._run_owner, self._run_length, self._acceptance_lead = own, 0, 0
        self._run_length += 1
        return self._run_length >= _MAX_RUN_LENGTH and self._acceptance_lead >= _MAX_RUN_LENGTH
