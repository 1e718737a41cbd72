"""Compiles a schema with the native validator, so that no pattern can backtrack for long."""

from functools import lru_cache

import jsonschema_rs
from jsonschema_rs import FancyRegexOptions, RegexOptions, ValidationError, Validator

from mesh_core.encoding.jsonio import JsonObject

_MAX_BACKTRACKS = 100_000
_MIN_BACKTRACKS = 16
# Each backtrack may read the whole string again, so a long string gets fewer.
_MAX_CHARACTERS_READ = 50_000_000


def compile_validator(schema: JsonObject) -> Validator:
    options: JsonObject = {"offline": True, "validate_formats": False}
    try:
        return jsonschema_rs.validator_for(schema, pattern_options=RegexOptions(), **options)
    except ValueError:
        # Look-around and back-references require the backtracking engine.
        options |= {"pattern_options": FancyRegexOptions(_MAX_BACKTRACKS)}
        jsonschema_rs.validator_for(schema, **options)
        return jsonschema_rs.validator_for(schema, keywords={"pattern": _Pattern}, **options)


class _Pattern:
    """The `pattern` keyword, with a backtrack limit that decreases with the string's length."""

    def __init__(self, parent_schema: JsonObject, value: str, schema_path: list[str | int]) -> None:
        self._pattern = value

    def validate(self, instance: object) -> None:
        if isinstance(instance, str):
            scaled_limit = _MAX_CHARACTERS_READ >> len(instance).bit_length()
            backtracks = max(_MIN_BACKTRACKS, min(scaled_limit, _MAX_BACKTRACKS))
            try:
                _compile_pattern(self._pattern, backtracks).validate(instance)
            except ValidationError as error:
                raise ValueError(error.message) from None


@lru_cache(1024)
def _compile_pattern(pattern: str, backtracks: int) -> Validator:
    options = FancyRegexOptions(backtracks)
    return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options)
