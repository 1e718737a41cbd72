"""Adapts a class with a `run` method to a `LocalTool`."""

import hashlib
import inspect
import threading
from collections.abc import Callable, Collection
from functools import cache, lru_cache
from typing import Any, cast

import invoker_service
from invoker_service import LocalTool, NotRunError, PythonBackend, ToolImplementation
from mesh_config import normalize_tool, prefix_errors
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError
from mesh_core.model import tool_errors
from mesh_core.model.call import Call
from mesh_core.model.tool import ToolConfig
from mesh_core.model.tool_errors import ToolConfigError, ToolError, ToolValidationError
from mesh_core.secrets import references
from mesh_core.secrets.redaction import redact_secrets
from mesh_core.secrets.references import MissingSecretError
from mesh_core.settings import read_variable
from tooluniverse.authoring.type_hints import get_parameters
from tooluniverse.base_tool import BaseTool
from tooluniverse.fingerprint import build_argument_key, compute_fingerprint, generate_unique_id

_RUN_OPTIONS = ("stream_callback", "use_cache", "validate")
_VALIDATORS = ("validate_parameters", "validate_input")


def check_class(cls: object) -> None:
    if not isinstance(cls, type):
        raise TypeError(f"{cls!r} is not a class. For a function, use @remote_tool.")
    if not _has_override(cls, "run"):
        raise TypeError(f"{cls.__name__} is not a tool: it must define `run(self, arguments)`.")


def complete_config(config: object, type_name: str) -> ToolConfig:
    """Validates and normalizes `config`, defaulting its `name` and `type` to `type_name`."""
    if not isinstance(config, dict):
        raise ConfigError(f"The config of {type_name} must be a dict.")
    config = {"name": config.get("tool_name", type_name), "type": type_name} | config
    if "parameter_schema" in config:
        config.setdefault("parameter", config.pop("parameter_schema"))
    with prefix_errors(f"The config of {type_name}"):
        return cast(ToolConfig, normalize_tool({"category": "custom"} | config))


def build_class_tool(cls: type, config: ToolConfig, instance: object = None) -> LocalTool:
    """Wraps `cls`, which is instantiated on the first call unless `instance` is passed."""
    implementation = ClassImplementation(cls, config, instance)
    # The pipeline reads `cacheable` from the config, so an override is called at load time.
    if _has_override(cls, "supports_caching"):
        is_cacheable = implementation.call_hook("supports_caching", fallback=bool)
        config = config | {"cacheable": bool(is_cacheable)}
    has_cache_key = _has_override(cls, "get_cache_key")
    return LocalTool(
        config,
        PythonBackend(implementation),
        blocking=not implementation.is_async,
        version=implementation.get_version,
        cache_key=implementation.get_cache_key if has_cache_key else build_argument_key,
        cache_ttl=implementation.get_cache_ttl if _has_override(cls, "get_cache_ttl") else None,
    )


def instantiate_tool(tool: LocalTool) -> None:
    """Instantiates the tool's class before the first call. Raises `ToolError` on failure."""
    assert isinstance(tool.backend, PythonBackend)
    try:
        tool.backend.implementation.prepare()
    except NotRunError as error:
        raise ToolConfigError(str(error)) from error.__context__


def get_init_error(tool: LocalTool) -> str:
    """Returns the error message of the last failed instantiation, or an empty string."""
    assert isinstance(tool.backend, PythonBackend)
    implementation = tool.backend.implementation
    return implementation.init_error if isinstance(implementation, ClassImplementation) else ""


class ClassImplementation(ToolImplementation):
    def __init__(self, cls: Any, config: ToolConfig, instance: object) -> None:
        self._class = cls
        self._config = config
        self._instance: Any = instance
        self._secrets: set[str] = set()
        self._init_lock = threading.Lock()
        self._run_options = _get_run_options(cls.run)
        self._validators = [name for name in _VALIDATORS if _has_override(cls, name)]
        user_classes = [base for base in cls.__mro__ if base not in (BaseTool, object)]
        self._get_fingerprint = cache(lambda: compute_fingerprint(user_classes))
        if instance is not None:
            # A passed `instance` may have any state, so its source cannot version the cache.
            self._get_fingerprint = cache(generate_unique_id)
        self.is_async = inspect.iscoroutinefunction(cls.run)
        self.streams = "stream_callback" in self._run_options
        self.is_prepared = instance is not None
        # The error message of the last failed instantiation.
        self.init_error = ""

    def prepare(self) -> None:
        with self._init_lock:
            if self.is_prepared:
                return
            try:
                config = _resolve_config(self._config, self._secrets)
                self._instance = _instantiate_class(self._class, config)
            except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's constructor
                cause = _build_init_error(self._config["name"], error)
                self.init_error = redact_secrets(str(cause), self.get_secrets())
                raise NotRunError(self.init_error) from cause
            self.is_prepared, self.init_error = True, ""

    def run(self, arguments: JsonObject, call: Call, stream: object) -> Any:
        if self._validators and call.validate:
            self._validate_arguments(arguments)
        if not self._run_options:
            return self._instance.run(arguments)
        if stream and (flag := getattr(self._instance, "STREAM_FLAG_KEY", None)):
            arguments.setdefault(flag, True)
        values = {"stream_callback": stream, "use_cache": call.use_cache, "validate": call.validate}
        return self._instance.run(arguments, **{name: values[name] for name in self._run_options})

    def _validate_arguments(self, arguments: JsonObject) -> None:
        for name in self._validators:
            validate = getattr(self._instance, name)
            try:
                result = validate(**arguments) if name == "validate_input" else validate(arguments)
            except ToolError as error:
                result = error
            except (ValueError, TypeError) as error:
                result = self._build_rejection(str(error))
            if result is False:
                result = self._build_rejection(f"{name} returned False")
            if isinstance(result, Exception):
                raise NotRunError from result

    def _build_rejection(self, cause: str) -> ToolValidationError:
        name = self._config["name"]
        return ToolValidationError(f"{name} rejected its arguments: {cause.rstrip('.')}.")

    def translate_error(self, error: BaseException) -> BaseException:
        if isinstance(error, ToolError) or not _has_override(self._class, "handle_error"):
            return error
        result = self.call_hook("handle_error", error, fallback=lambda: None)
        return result if isinstance(result, ToolError) else error

    def get_secrets(self) -> Collection[str]:
        env_names = [
            *(self._config.get("required_api_keys") or ()),
            *(self._config.get("optional_api_keys") or ()),
            *getattr(self._instance, "_credentials_read", ()),
        ]
        return self._secrets | {read_variable(name) for name in env_names}

    def get_version(self) -> str:
        """Hashes the source and the resolved settings, which may refer to another server."""
        if _has_override(self._class, "get_cache_version"):
            return str(self.call_hook("get_cache_version", fallback=generate_unique_id))
        if not self.is_prepared:
            try:
                _resolve_config(self._config, self._secrets)
            except MissingSecretError:
                return generate_unique_id()
        inputs = repr([self._get_fingerprint(), *sorted(self._secrets)])
        return hashlib.sha256(inputs.encode()).hexdigest()

    def get_cache_key(self, arguments: JsonObject) -> str:
        return str(self.call_hook("get_cache_key", arguments, fallback=generate_unique_id))

    def get_cache_ttl(self, value: object) -> float | None:
        """Returns 0, which disables caching, if `get_cache_ttl` raises or returns a non-number."""
        seconds = self.call_hook("get_cache_ttl", value, fallback=float)
        return seconds if isinstance(seconds, int | float | None) else 0

    def call_hook(self, hook: str, *args: object, fallback: Callable[[], object]) -> object:
        """Calls the optional method `hook`. Returns `fallback()` if it raises."""
        try:
            self.prepare()
            return getattr(self._instance, hook)(*args)
        except Exception:  # noqa: BLE001
            return fallback()


@lru_cache(maxsize=1024)
def _get_run_options(run: Callable[..., Any]) -> list[str]:
    """Returns the `_RUN_OPTIONS` that `run` accepts. Cached: thousands of configs may share it."""
    return [name for name in _RUN_OPTIONS if name in get_parameters(run)]


def _has_override(cls: type, method: str) -> bool:
    attribute = getattr(cls, method, None)
    return callable(attribute) and attribute is not getattr(BaseTool, method, None)


def _instantiate_class(cls: Any, config: JsonObject) -> object:
    """Selects constructor arguments by signature, so that the constructor never runs twice."""
    parameters = list(get_parameters(cls).values())
    if any(p.name == "tool_config" and p.kind is not p.POSITIONAL_ONLY for p in parameters):
        return cls(tool_config=config)
    if not parameters or (param := parameters[0]).kind is param.KEYWORD_ONLY:
        return cls()
    if param.kind is param.VAR_KEYWORD:
        return cls(tool_config=config)
    return cls(config) if param.default is param.empty or param.name == "config" else cls()


def _build_init_error(name: str, error: BaseException) -> ToolError:
    if isinstance(error, ToolError):
        return error
    if isinstance(error, MissingSecretError):
        return ToolConfigError(f"{name} cannot start. {error}", next_steps=["Set it, then retry."])
    cls = tool_errors.ToolDependencyError if isinstance(error, ImportError) else ToolConfigError
    cause = invoker_service.describe_exception(error)
    return cls(f"{name} cannot start: its constructor raised {cause}")


def _resolve_config(config: ToolConfig, secrets: set[str]) -> JsonObject:
    """Returns a copy for the instance with `settings` resolved. Adds each secret to `secrets`."""
    return {k: _resolve_value(v, secrets if k == "settings" else None) for k, v in config.items()}


def _resolve_value(value: Any, secrets: set[str] | None) -> Any:
    if isinstance(value, dict):
        return {key: _resolve_value(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_value(item, secrets) for item in value]
    if secrets is None or not isinstance(value, str) or not references.has_reference(value):
        return value
    secrets.update(map(references.resolve_secrets, references.find_references(value)))
    return references.resolve_secrets(value)
