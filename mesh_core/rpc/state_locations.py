"""Records which invoker process has each caller's upstream sessions.

After a failover or restart, the new invoker cannot detect that the caller had state on another one,
so the client reports it. This works without Redis, but only for state that this client has used.
With Redis, the invokers also detect a move for any other client.
"""

from mesh_core.model.principal import Principal


class StateLocations:
    def __init__(self) -> None:
        # State ids, by principal id, then by invoker id, then by upstream name.
        self._state_ids: dict[str, dict[str, dict[str, str]]] = {}

    def record(self, principal: Principal, upstream: str, invoker_id: str, state_id: str) -> None:
        locations = self._state_ids.setdefault(principal.id, {})
        if upstream not in locations.get(invoker_id, ()):
            for other_id, state_ids in list(locations.items()):
                state_ids.pop(upstream, None)
                if not state_ids:
                    del locations[other_id]
        locations.setdefault(invoker_id, {})[upstream] = state_id

    def find_moved_upstreams(self, principal: Principal, invoker_id: str) -> dict[str, str]:
        """Returns the ids of `principal`'s state on other invokers, by upstream name."""
        return {
            upstream: state_id
            for other_id, state_ids in self._state_ids.get(principal.id, {}).items()
            if other_id != invoker_id
            for upstream, state_id in state_ids.items()
        }
