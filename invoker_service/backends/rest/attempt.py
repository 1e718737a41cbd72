"""One attempt at a REST tool call: sends the request, follows redirects, builds the outcome."""

import contextlib
from collections.abc import Collection, Mapping

from msgspec.structs import replace
from yarl import URL

from invoker_service.backends.base import BackendContext, build_too_large_failure
from invoker_service.backends.credentials import Credentials
from invoker_service.backends.http import build_status_failure, build_transport_failure
from invoker_service.backends.quota_headers import report_quota
from invoker_service.backends.rest import redirects
from invoker_service.backends.rest.config import is_plain_post, read_fields
from invoker_service.backends.rest.metadata import attach_metadata, merge_metadata, read_location
from invoker_service.backends.rest.redirects import READ_METHODS, HttpRequest
from invoker_service.backends.rest.request import Request, RequestBuilder
from invoker_service.backends.rest.response import InvalidResponseError, RestResponse, build_result
from invoker_service.backends.rest.truncation import find_truncation
from invoker_service.backends.rest.url_template import ArgumentError
from invoker_service.context import CallContext
from mesh_core.encoding import jsonio
from mesh_core.errors import ConfigError, TooLargeError
from mesh_core.limits import TOO_DEEP
from mesh_core.model.outcome import Failure, Fault, JsonResult, Outcome, Reason, Success
from mesh_core.model.result_values import build_tool_failure, is_error_value
from mesh_core.model.tool import ToolSpec
from mesh_core.runtime.http_client import TRANSPORT_ERRORS, get_tls_context
from mesh_core.secrets.redaction import redact_json, redact_secrets
from mesh_core.telemetry import tracing

_MAX_DETAIL_LENGTH = 500
_MAX_ERROR_BYTES = 64 * 1024
_STATUS_KEYS = frozenset({"success", "status", "error"})
_CONDITIONAL_HEADERS = frozenset({"if-none-match", "if-modified-since"})

_Response = RestResponse | Failure


class RestAttempt:
    def __init__(self, backend_context: BackendContext, tool: ToolSpec) -> None:
        self._name = tool.name
        self._upstream = backend_context.upstream.name
        self._get_http_pool = backend_context.get_http_pool
        self._tls = get_tls_context(backend_context.upstream.ca_file)
        self._is_plain_post = is_plain_post(tool.config)
        self._fields = read_fields(tool.config)
        self._builder = RequestBuilder(self._fields, tool.schema)
        self._provider = self._builder.credential_provider
        try:
            self.origin = str(redirects.validate_host(URL(self._builder.template.origin)))
        except ValueError:
            raise ConfigError("The tool's URL has an invalid host name. Correct the URL.") from None

    async def __call__(self, context: CallContext) -> Outcome:
        try:
            credentials = await self._provider.load()
        except ConfigError as error:
            failure = Failure(Reason.UNAVAILABLE, f"{self._name} cannot be called. {error}")
            steps = ("Set its credential on the host that runs the mesh.",)
            return replace(failure, next_steps=steps, error_type="ToolAuthError", retriable=False)
        outcome = await self._send_call(context, credentials)
        new_auth = context.repeatable and await self._provider.refresh_on_401(outcome, credentials)
        return await self._send_call(context, new_auth) if new_auth else outcome

    async def _send_call(self, context: CallContext, credentials: Credentials) -> Outcome:
        try:
            request = self._builder.build(context.arguments, credentials)
        except (ArgumentError, UnicodeEncodeError) as error:
            cause = error if isinstance(error, ArgumentError) else "An argument is not valid UTF-8."
            steps = ("Correct the arguments and call again.",)
            return Failure(Reason.INVALID_ARGUMENTS, f"{self._name}: {cause}", next_steps=steps)
        if trace := tracing.get_carrier() or context.call.trace:
            _add_trace_headers(request.headers, trace)
        outcome = await self._send_with_redirects(request, context.repeatable)
        if isinstance(outcome, Success):
            return outcome
        details = (outcome.details or {}) | {"url": request.display_url}
        return replace(outcome, details=redact_secrets(details, request.secrets))

    async def _send_with_redirects(self, request: Request, repeatable: bool) -> Outcome:
        url = URL(self.origin + request.target, encoded=True)
        requests = [HttpRequest(self._fields.method, url, request.headers, request.body)]
        # A GET that is configured with `repeatable: false` also has side effects.
        is_write = self._fields.method not in READ_METHODS or not repeatable
        redirect = None
        response = await self._send_request(requests[0], request.secrets)
        while next_request := _find_redirect(response, requests, is_write):
            redirect = response
            requests.append(next_request)
            response = await self._send_request(next_request, request.secrets)
        if isinstance(response, Failure):
            outcome: Outcome = response
        elif _is_success(response):
            outcome = await self._read_success(response, request)
        else:
            outcome = self._build_http_failure(response)
            redirect = response if response.status < 400 else redirect
        if isinstance(redirect, RestResponse) and isinstance(outcome, Failure):
            return self._add_redirect(outcome, redirect, is_write)
        return outcome

    def _add_redirect(self, failure: Failure, redirect: RestResponse, is_write: bool) -> Failure:
        """The first request was delivered, so the call may have run despite a later failure."""
        method, message, fault = self._fields.method, failure.message, failure.fault
        if fault is Fault.UNREACHABLE or (is_write and fault in (Fault.THROTTLED, Fault.REFUSED)):
            fault = Fault.TOOL_FAILED
        details = failure.details or {}
        if location := read_location(redirect):
            details = details | {"location": location}
            message += f" The request was redirected to {location[:_MAX_DETAIL_LENGTH]}."
        if is_write:
            message += f" The upstream received the {method}, and may have run it."
        return replace(failure, message=message, fault=fault, details=details)

    async def _send_request(self, request: HttpRequest, secrets: Collection[str]) -> _Response:
        try:
            pending_response = self._get_http_pool().request(
                request.method, request.url, request.headers, request.body, self._tls
            )
            async with await pending_response as stream:
                status, headers, body = stream.status, stream.headers, b""
                report_quota(headers)
                if status >= 300:
                    # The status determines the failure, even if the error body is truncated.
                    with contextlib.suppress(*TRANSPORT_ERRORS):
                        while len(body) < _MAX_ERROR_BYTES and (chunk := await stream.read_chunk()):
                            body += chunk
                elif request.method != "HEAD":
                    body = await stream.read_body()
                media_type, charset = stream.content_type, stream.charset
                return RestResponse(request, status, headers, media_type, charset, body, secrets)
        except ConfigError as error:
            message = f"Tool {self._name!r} cannot be called. {error}"
            return Failure(Reason.TOOL_ERROR, message, error_type="ToolConfigError")
        except TRANSPORT_ERRORS as error:
            return build_transport_failure(self._upstream, error)
        except TooLargeError as error:
            return build_too_large_failure(self._upstream, error)

    async def _read_success(self, response: RestResponse, request: Request) -> Outcome:
        try:
            if cause := await find_truncation(response, self._fields):
                message = f"The response of upstream {self._upstream!r} is incomplete: {cause}."
                steps = ("Try again later.",)
                return Failure(Reason.UNAVAILABLE, message, Fault.ENDPOINT_FAILED, steps)
            return self._build_outcome(response, request)
        except RecursionError:
            return build_too_large_failure(self._upstream, TooLargeError(TOO_DEEP))
        except TooLargeError as error:
            return build_too_large_failure(self._upstream, error)
        except InvalidResponseError as error:
            message = f"Upstream {self._upstream!r} responded to {self._name} with {error}."
            next_step = "Check the arguments: the requested resource may not exist."
            if self._fields.method not in READ_METHODS:
                next_step = "The tool may have run: check its effect before calling it again."
            return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, (next_step,))

    def _build_outcome(self, response: RestResponse, request: Request) -> Outcome:
        top_level = None
        if self._is_plain_post:
            value, top_level = response.read_data() if response.body else (None, None)
            value = attach_metadata(value, top_level, response)
        else:
            value = build_result(response, self._fields, request)
            value = merge_metadata(value, response)
        payload = jsonio.encode(value)
        jsonio.check_limits(payload)
        result = JsonResult(redact_json(payload, request.secrets))
        # A cached 202 would report the work as pending after it has finished.
        success = Success(result, cacheable=response.status != 202)
        if isinstance(top_level, dict) and not _STATUS_KEYS.isdisjoint(top_level):
            return self._parse_tool_error(result) or success
        return success

    def _parse_tool_error(self, result: JsonResult) -> Failure | None:
        with contextlib.suppress(ValueError, TooLargeError):
            if is_error_value(value := jsonio.decode(result.json)):
                return build_tool_failure(self._name, value, result)
        return None

    def _build_http_failure(self, response: RestResponse) -> Failure:
        failure = build_status_failure(self._upstream, response.status, response.headers)
        text = redact_secrets(response.lossy_text, response.secrets)
        detail = text[:_MAX_DETAIL_LENGTH]
        message = failure.message
        if detail.strip() and response.media_type != "text/html":
            message += f" Response body: {' '.join(detail.split())}"
        next_steps = failure.next_steps
        if self._fields.unreachable_alternatives and response.status >= 400:
            next_steps += (self._fields.unreachable_alternatives,)
        details = (failure.details or {}) | {"detail": detail}
        failure = replace(failure, message=message, next_steps=next_steps, details=details)
        if self._is_plain_post and failure.fault is Fault.ANSWERED:
            body = JsonResult(jsonio.replace_lone_surrogates(text.encode()))
            tool_error = self._parse_tool_error(body)
            return replace(failure, result=tool_error.result if tool_error else None)
        return failure


def _add_trace_headers(headers: dict[str, str], trace: Mapping[str, str]) -> None:
    """A gRPC caller can put any key and value in `trace`, and must not set other headers."""
    for name in ("traceparent", "tracestate"):
        value = trace.get(name)
        if value and value.isprintable() and name not in map(str.lower, headers):
            headers[name] = value


def _find_redirect(resp: _Response, chain: list[HttpRequest], is_write: bool) -> HttpRequest | None:
    if isinstance(resp, Failure) or resp.status < 300 or len(chain) > redirects.MAX_REDIRECTS:
        return None
    location = resp.headers.get("Location", "")
    request = redirects.build_redirect_request(chain[-1], resp.status, location, resp.secrets)
    # A server may have executed the request before it redirected.
    if request and is_write and request.get_identity() in map(HttpRequest.get_identity, chain):
        return None
    return request


def _is_success(response: RestResponse) -> bool:
    """304 is the expected response to a conditional request."""
    if response.status != 304:
        return response.status < 300
    return not _CONDITIONAL_HEADERS.isdisjoint(map(str.lower, response.request.headers))
