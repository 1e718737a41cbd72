"""Shared behaviour of the soak test's tools: log the execution, then choose a random fault."""

import hashlib
import os
from collections import Counter
from enum import Enum, auto
from pathlib import Path
from random import Random

# Environment variables for the directory of execution logs, and for the fault seed.
RUNS_VARIABLE = "SOAK_RUNS"
SEED_VARIABLE = "SOAK_SEED"


class FaultKind(Enum):
    NONE = auto()
    SLOW = auto()
    HANG = auto()
    ERROR = auto()
    THROTTLE = auto()
    STATUS = auto()
    DROP = auto()
    GARBAGE = auto()


_FAULT_PERCENTAGES = {
    FaultKind.NONE: 76,
    FaultKind.SLOW: 10,
    FaultKind.HANG: 2,
    FaultKind.ERROR: 2,
    FaultKind.THROTTLE: 1,
    FaultKind.STATUS: 5,
    FaultKind.DROP: 3,
    FaultKind.GARBAGE: 1,
}


def build_payload(call_id: str) -> str:
    """Returns a payload unique to `call_id`. One in 32 is 200 KB, so it arrives in chunks."""
    digest = hashlib.sha256(call_id.encode()).digest()
    return f"{call_id} é→ {digest.hex() * (3200 if digest[0] < 8 else 1)}"


class FaultInjector:
    """Chooses one tool server's faults, and logs its executions."""

    def __init__(self, name: str) -> None:
        path = Path(os.environ[RUNS_VARIABLE], name)
        # Unbuffered, so that the log survives `kill -9`.
        self._execution_log = path.open("ab", buffering=0)
        # A restarted server must not repeat the same fault sequence.
        self.random = Random(f"{os.environ[SEED_VARIABLE]} {name} {path.stat().st_size}")

    def choose_fault(self, call_id: str) -> FaultKind:
        [fault] = self.random.choices(list(_FAULT_PERCENTAGES), list(_FAULT_PERCENTAGES.values()))
        if fault is not FaultKind.THROTTLE:
            self._execution_log.write(f"{call_id}\n".encode())
        return fault

    def choose_delay(self) -> float:
        return self.random.uniform(0.02, 0.5)


def count_executions(directory: Path) -> Counter[str]:
    return Counter(line for path in directory.iterdir() for line in path.read_text().splitlines())
