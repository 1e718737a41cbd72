"""Validates values against JSON Schemas, in time that is linear in the size of each."""

import re
from functools import cache, cached_property

import jsonschema_rs

from invoker_service.schemas.compiler import compile_validator
from invoker_service.schemas.evaluator import SchemaEvaluator, SchemaViolation, find_native_error
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, TooLargeError
from mesh_core.limits import MAX_SCHEMA_REFERENCES
from mesh_core.schemas.graph import SchemaNode
from mesh_core.schemas.references import META_SCHEMA_URIS, detect_draft

_MAX_MESSAGE_LENGTH = 300
_REFERENCE = re.compile(rb'"\$(?:ref|dynamicRef|recursiveRef)"')


class SchemaValidator:
    """A compiled schema. Raises `ConfigError` if it is invalid. Never fetches a remote `$ref`."""

    def __init__(self, schema: JsonObject) -> None:
        self._schema = schema
        self._native_validator = None
        try:
            text, _ = jsonio.encode_value(schema)
            reference_count = len(_REFERENCE.findall(text))
            if reference_count > MAX_SCHEMA_REFERENCES:
                raise ValueError(f"it has more than {MAX_SCHEMA_REFERENCES:,} references")
            _check_against_meta_schema(schema)
            # Only these keywords can make the native validator evaluate a subschema twice.
            is_tree = not reference_count and b'"unevaluated' not in text
            if not is_tree:
                self._evaluator.check_keywords()
            if is_tree or self._evaluator.is_native_cost_bounded():
                self._native_validator = compile_validator(schema)
        except (TypeError, ValueError, TooLargeError, jsonschema_rs.ReferencingError) as error:
            raise ConfigError(f"The schema is not valid: {summarize_error(error)}.") from None
        # Whether validation depth can exceed the schema's depth.
        self.is_recursive = b'"uniqueItems"' in text or not (is_tree or self._evaluator.is_finite)
        self.is_valid = (self._native_validator or self._evaluator).is_valid

    @cached_property
    def _evaluator(self) -> SchemaEvaluator:
        return SchemaEvaluator(self._schema)

    @property
    def root_node(self) -> SchemaNode:
        return self._evaluator.root

    def find_first_error(self, value: object) -> SchemaViolation | None:
        if self._native_validator and self._native_validator.is_valid(value):
            return None
        violation = self._evaluator.find_violation(value)
        if self._native_validator and not violation:
            # The evaluator lacks the optional assertions of old drafts, such as `contentEncoding`.
            violation = find_native_error(self._native_validator, value)
        return violation and violation._replace(message=summarize_error(violation.message))


def _check_against_meta_schema(schema: JsonObject) -> None:
    """The native error copies an invalid schema many times for each level of its nesting."""
    if jsonschema_rs.meta.is_valid(schema):
        return
    if violation := _load_meta_schema(detect_draft(schema)).find_first_error(schema):
        path = ".".join(map(str, violation.path))
        location = f" at `{path:.100}`" if path else ""
        raise ConfigError(f"The schema is not valid{location}: {violation.message}.")
    raise ValueError("a subschema does not match the meta-schema that its `$schema` names")


@cache
def _load_meta_schema(draft: int) -> SchemaValidator:
    return SchemaValidator({"$ref": META_SCHEMA_URIS[draft]})


def summarize_error(error: Exception | str) -> str:
    """Returns the first line, elided in the middle to keep the value and the cause."""
    line = str(getattr(error, "message", error)).partition("\n")[0].rstrip(".")
    half = _MAX_MESSAGE_LENGTH // 2
    return line if len(line) <= _MAX_MESSAGE_LENGTH else f"{line[:half]} ... {line[-half:]}"
