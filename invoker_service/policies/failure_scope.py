"""Limits an open breaker to calls like those that failed: by caller, tool and arguments.

Arguments that cause errors look like an outage until another kind of call is tried.
"""

import re
from collections import Counter

from invoker_service.context import CallContext, CallSource
from mesh_core.encoding import jsonio

# With this many distinct values, the cause is not specific to the caller, tool or arguments.
_MAX_DISTINCT_VALUES = 5
# One failed call may be a transient error that coincides with another caller's failures.
_MIN_FAILED_CALLS = 2
_WORD_PATTERN = re.compile(rb"[A-Za-z]+")
_MAX_SCANNED_BYTES = 1024


def get_call_source(context: CallContext) -> CallSource:
    if context.stats.source is None:
        try:
            arguments = jsonio.encode(context.arguments)
        except TypeError, ValueError, RecursionError:
            # An in-process tool may receive any Python object.
            arguments = b""
        words = frozenset(_WORD_PATTERN.findall(arguments, endpos=_MAX_SCANNED_BYTES))
        context.stats.source = CallSource(
            context.call.principal.id, context.call.tool, hash(arguments), words
        )
    return context.stats.source


class FailureScope:
    """What the failed calls of one run have in common."""

    def __init__(self) -> None:
        # By caller, by tool and by hash of the arguments.
        self._counts: list[Counter[object]] = [Counter(), Counter(), Counter()]
        # The words in the arguments of every failed call, such as `xml` in {"format": "xml"}.
        self._common_words: frozenset[bytes] | None = None
        self._revision_count = 0
        self._is_global = False

    def add(self, source: CallSource | None) -> None:
        """`source` is None for a failure that would have happened to any call."""
        if source is None:
            self._is_global = True
            return
        for counts, value in zip(self._counts, source, strict=False):
            if len(counts) < _MAX_DISTINCT_VALUES:
                counts[value] += 1
        if self._common_words is None:
            self._common_words = source.words
        elif not self._common_words <= source.words:
            self._revision_count += 1
            is_specific = self._revision_count < _MAX_DISTINCT_VALUES
            self._common_words &= source.words if is_specific else frozenset()

    def contains(self, context: CallContext, threshold: int) -> bool:
        """`threshold` is the breaker's number of failed calls, which bounds the evidence."""
        if self._is_global:
            return True
        source = get_call_source(context)
        if self._common_words and not self._common_words <= source.words:
            return False
        max_distinct = max(2, min(_MAX_DISTINCT_VALUES, threshold))
        return all(
            len(counts) >= max_distinct or counts[value] >= min(_MIN_FAILED_CALLS, threshold)
            for counts, value in zip(self._counts, source, strict=False)
        )
