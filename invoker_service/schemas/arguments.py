"""Validates a call's arguments against its tool's schema, coercing common model errors."""

from invoker_service.schemas.evaluator import SchemaViolation
from invoker_service.schemas.validator import SchemaValidator, summarize_error
from mesh_core.encoding import jsonio
from mesh_core.encoding.json_conversion import check_nesting
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError, find_close_matches
from mesh_core.json_schema import COMBINATORS, REFERENCE_KEYWORDS
from mesh_core.model.outcome import Failure, Reason
from mesh_core.schemas.coercion import coerce_arguments
from mesh_core.settings import Setting

# With any of these, a schema may accept names that its `properties` does not list.
_OPEN_KEYWORDS = ("additionalProperties", "patternProperties", *REFERENCE_KEYWORDS, *COMBINATORS)


class ArgumentValidator:
    def __init__(self, tool: str, schema: JsonObject, operation: object = None) -> None:
        """`operation` is the only default that is applied: multi-operation tools rely on it."""
        self._tool, self._schema, self._operation = tool, schema, operation
        self._validator = SchemaValidator(schema)
        self._properties: JsonObject = schema.get("properties") or {}
        self._should_coerce = Setting.COERCE_TYPES.read_boolean(default=True)
        self._is_open = not self._properties or any(map(schema.get, _OPEN_KEYWORDS))

    def __call__(self, arguments: JsonObject) -> JsonObject | Failure:
        """Returns the arguments to send, or a `Failure`. Never mutates `arguments`."""
        has_valid_names = self._is_open or arguments.keys() <= self._properties.keys()
        if not has_valid_names and (failure := self._check_unknown_names(arguments)):
            return failure
        if self._operation is not None and "operation" not in arguments:
            arguments = arguments | {"operation": self._operation}
        try:
            return self._validate_arguments(arguments)
        except TooLargeError as error:
            return _build_too_large_failure(self._tool, error)
        except ValueError:
            # A tool in this process receives non-JSON Python objects unchanged.
            json_values = {str(name): _to_json_value(value) for name, value in arguments.items()}
            if isinstance(result := self._validate_arguments(json_values), Failure):
                return result
            return {k: arguments.get(k) if v == json_values[k] else v for k, v in result.items()}

    def _validate_arguments(self, arguments: JsonObject) -> JsonObject | Failure:
        """Checks nesting too: an in-process caller may pass a cycle that the schema skips."""
        if self._validator.is_recursive:
            check_nesting(arguments)
        if self._validator.is_valid(arguments):
            return arguments
        check_nesting(arguments)
        root = self._validator.root_node
        arguments = coerce_arguments(arguments, root, converts_strings=self._should_coerce)
        error = self._validator.find_first_error(arguments)
        return self._build_violation_failure(error) if error else arguments

    def _check_unknown_names(self, arguments: JsonObject) -> Failure | None:
        """Rejects unknown arguments only if they are probable typos that would be ignored."""
        extras = [str(name)[:100] for name in arguments if name not in self._properties][:20]
        unset = [name for name in self._properties if name not in arguments]
        details = {"unknown_parameters": extras, "valid_parameters": list(self._properties)}
        for name in extras:
            if suggestions := find_close_matches(name, unset, cutoff=0.75):
                cause = f"unknown argument {name!r}. Did you mean {suggestions[0]!r}?"
                return _build_input_failure(self._tool, cause, details)
        if self._schema.get("additionalProperties") is False or len(unset) == len(self._properties):
            cause = f"unknown argument {extras[0]!r}. Valid names: {', '.join(self._properties)}"
            return _build_input_failure(self._tool, cause, details)
        return None

    def _build_violation_failure(self, error: SchemaViolation) -> Failure:
        path, message = error.path, error.message
        parameter = str(path[0]) if path else error.missing_property
        schema = self._properties.get(parameter or "", self._schema)
        details: JsonObject = {"validation_error": message, "path": path, "schema": schema}
        details |= {"parameter": parameter, "expected": error.keyword}
        location = f"{'.'.join(map(str, path))[:100]!r}: " if path else ""
        return _build_input_failure(self._tool, location + message, details)


def _build_input_failure(tool: str, cause: str, details: JsonObject | None = None) -> Failure:
    message = f"Invalid arguments for {tool!r}: {cause}{'' if cause.endswith('?') else '.'}"
    next_steps = ("Correct the arguments and retry.",)
    return Failure(Reason.INVALID_ARGUMENTS, message, next_steps=next_steps, details=details)


def _build_too_large_failure(tool: str, error: TooLargeError) -> Failure:
    message = f"The arguments for {tool!r} are {error}."
    return Failure(Reason.TOO_LARGE, message, next_steps=("Reduce the size of the arguments.",))


def parse_arguments(tool: str, arguments: object, *, as_json: bool) -> JsonObject | Failure:
    """With `as_json`, Python objects are converted to their JSON representation."""
    try:
        if as_json and isinstance(arguments, dict):
            arguments = jsonio.encode_exact(arguments)
        if isinstance(arguments, bytes):
            arguments = jsonio.decode(arguments or b"{}")
    except TooLargeError as error:
        return _build_too_large_failure(tool, error)
    except (TypeError, ValueError) as error:
        return _build_input_failure(tool, summarize_error(error))
    if not isinstance(arguments, dict):
        return _build_input_failure(tool, "expected a JSON object")
    return arguments


def _to_json_value(value: object) -> object:
    """Returns `value` as JSON data. A value that is not serializable becomes an empty object."""
    try:
        return jsonio.decode(jsonio.encode_value([value])[0])[0]
    except TypeError, ValueError, TooLargeError:
        return {}
