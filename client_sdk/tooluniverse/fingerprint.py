"""Computes the code version and the argument key that identify a cached result."""

import hashlib
import inspect
import json
import sys
import uuid
from collections.abc import Iterable
from typing import Any

from mesh_core.encoding.json_conversion import check_nesting
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError


def compute_fingerprint(definitions: Iterable[Any]) -> str:
    """Returns a digest of the modules that define these classes or functions.

    Returns a random ID if the source does not determine behaviour: a closure or a notebook cell.
    """
    digest = hashlib.sha256()
    for definition in definitions:
        name = getattr(definition, "__qualname__", "<locals>")
        if "<locals>" in name or inspect.ismethod(definition):
            return generate_unique_id()
        try:
            source = inspect.getsource(sys.modules[definition.__module__])
        except KeyError, OSError, TypeError:
            return generate_unique_id()
        digest.update(f"{name} {source}".encode())
    return digest.hexdigest()


def build_argument_key(arguments: JsonObject) -> str:
    """Serializes `arguments`. Unlike the wire format, distinguishes NaN and infinity from None.

    Raises `TypeError` or `ValueError` for non-JSON objects, so that the call is not cached.
    """
    try:
        check_nesting(arguments)
    except TooLargeError as error:
        raise ValueError(f"the arguments are {error}") from None
    return json.dumps(arguments, sort_keys=True)


def generate_unique_id() -> str:
    return uuid.uuid4().hex
