"""Calls a tool that is published on a mesh, or on the hosted platform, through `/tools/call`."""

import asyncio
import contextlib
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
from yarl import URL

from invoker_service.backends.base import Backend, BackendContext, build_too_large_failure
from invoker_service.backends.credentials import ApiKeySource, CredentialProvider, Credentials
from invoker_service.backends.http import build_status_failure, build_transport_failure
from invoker_service.backends.http_probe import probe_origin
from invoker_service.backends.quota_headers import report_quota
from invoker_service.context import CallContext, Handler
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import ConfigError, TooLargeError
from mesh_core.model.outcome import Failure, Fault, JsonResult, Outcome, Reason, Success
from mesh_core.model.tool import ToolSpec
from mesh_core.runtime.asyncio_tasks import spawn_task
from mesh_core.runtime.backoff import compute_backoff
from mesh_core.runtime.http_client import TRANSPORT_ERRORS
from mesh_core.runtime.http_response import IncompleteBodyError
from mesh_core.secrets.redaction import redact_secrets
from mesh_core.sharing import platform, publication

_INITIAL_POLL_SECONDS = 0.1
_MAX_POLL_SECONDS = 1.0
_MAX_FAILED_POLLS = 5
_CANCEL_TIMEOUT_SECONDS = 5.0
# With `Prefer`, a mesh pads a slow response, so that it does not exceed a proxy's idle timeout.
_HEADERS = {"Accept": "application/json", "Prefer": "keep-alive"}
_JOB_ID = re.compile(r"[A-Za-z0-9_-]{1,200}")


class _DeferredResponse(msgspec.Struct):
    """The body of a padded response, whose real status was unknown when its headers were sent."""

    status: int
    headers: dict[str, str]
    body: msgspec.Raw


class PlatformBackend(Backend):
    def __init__(self, backend_context: BackendContext) -> None:
        self._context = backend_context
        self._get_http_pool = backend_context.get_http_pool
        self._name = backend_context.upstream.name
        self._cancellations: set[asyncio.Task[None]] = set()

    def bind(self, tool: ToolSpec) -> Handler:
        try:
            fields = msgspec.convert(tool.config.get("fields"), platform.PlatformFields)
        except msgspec.ValidationError as error:
            raise ConfigError(f"The `fields` of {tool.name} are not valid: {error}.") from None
        if publication.parse_publication_id(fields.resource_id) != fields.resource_id.lower():
            raise ConfigError(f"The `resource_id` of {tool.name} is not a UUID.")
        base_url = platform.normalize_service_url(fields.base_url)
        key_source = ApiKeySource(partial(platform.get_api_key, base_url))
        provider = CredentialProvider(_HEADERS, (), [key_source])
        return partial(self._call_tool, provider, base_url, fields.resource_id)

    async def probe(self, tenant: str) -> Failure | None:
        return await probe_origin(
            self._context, platform.normalize_service_url(self._context.address)
        )

    async def close(self) -> None:
        await asyncio.gather(*self._cancellations)

    async def _call_tool(
        self, provider: CredentialProvider, base_url: str, resource_id: str, context: CallContext
    ) -> Outcome:
        try:
            credentials = await provider.load()
        except ConfigError as error:
            return Failure(Reason.FORBIDDEN, str(error))
        url = base_url + platform.CALL_PATH
        body = jsonio.encode({"tool": resource_id, "arguments": context.arguments})
        payload = await self._send_request("POST", url, credentials, body)
        if context.repeatable and (new_auth := await provider.refresh_on_401(payload, credentials)):
            credentials = new_auth
            payload = await self._send_request("POST", url, credentials, body)
        if isinstance(payload, Failure):
            return payload
        if not (job_id := payload.get("job_id")):
            return _build_success(payload.get("result", payload), payload.get("warnings"))
        path = f"/remote-tool-jobs/{job_id}"
        if not _JOB_ID.fullmatch(str(job_id)) or payload.get("status_url") != path:
            return self._build_invalid_response_failure("an invalid `job_id` or `status_url`")
        return await self._poll_job(base_url + path, provider, credentials)

    async def _poll_job(
        self, url: str, provider: CredentialProvider, credentials: Credentials
    ) -> Outcome:
        """Polls the job at `url`. Cancels an abandoned job, since it may be expensive."""
        poll_count, failure_count, is_finished = 0, 0, False
        try:
            while True:
                job = await self._send_request("GET", url, credentials)
                if not isinstance(job, Failure):
                    if is_finished := job.get("status") in ("succeeded", "failed", "cancelled"):
                        return self._build_job_outcome(job, credentials)
                    failure_count = 0
                elif (failure_count := failure_count + 1) >= _MAX_FAILED_POLLS:
                    # The job has started, regardless of the poll's own `Fault`.
                    message = f"Polling a running job failed. {job.message}"
                    return Failure(Reason.UNAVAILABLE, message, Fault.ENDPOINT_FAILED)
                else:
                    credentials = await provider.refresh_on_401(job, credentials) or credentials
                delay = compute_backoff(poll_count, _INITIAL_POLL_SECONDS, _MAX_POLL_SECONDS)
                await asyncio.sleep(delay)
                poll_count += 1
        finally:
            if not is_finished:
                spawn_task(self._cancel_job(url, credentials), self._cancellations)

    def _build_job_outcome(self, job: JsonObject, credentials: Credentials) -> Outcome:
        if job["status"] != "succeeded":
            error = redact_secrets(job.get("error"), credentials.secrets)
            cause = error or f"the job was {job['status']}"
            return Failure(Reason.TOOL_ERROR, f"Upstream {self._name!r}: {cause}", Fault.ANSWERED)
        result = job.get("result")
        return _build_success(result.get("value", result) if isinstance(result, dict) else result)

    async def _cancel_job(self, url: str, credentials: Credentials) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_TIMEOUT_SECONDS):
                await self._send_request("DELETE", url, credentials)

    async def _send_request(
        self, method: str, url: str, credentials: Credentials, body: bytes | None = None
    ) -> JsonObject | Failure:
        headers = credentials.headers | ({"Content-Type": "application/json"} if body else {})
        try:
            response = await self._get_http_pool().request(method, URL(url), headers, body)
            async with response:
                data = await response.read_body()
            status = response.status
            response_headers: Mapping[str, str] = response.headers
            if response.headers.get("Preference-Applied") == "keep-alive":
                envelope = msgspec.json.decode(data, type=_DeferredResponse)
                status, data = envelope.status, bytes(envelope.body)
                response_headers = envelope.headers
            # The requests that poll or cancel a job may have a quota of their own.
            if method == "POST":
                report_quota(response_headers)
            if status >= 300:
                data = redact_secrets(data, credentials.secrets)
                return self._build_http_failure(status, response_headers, data)
            payload = jsonio.decode(jsonio.replace_lone_surrogates(data))
        except TRANSPORT_ERRORS as error:
            return build_transport_failure(self._name, error)
        except TooLargeError as error:
            return build_too_large_failure(self._name, error)
        except msgspec.DecodeError, UnicodeDecodeError:
            if data.lstrip()[:1] in (b"", b"{"):
                cause = IncompleteBodyError("its JSON is truncated")
                return build_transport_failure(self._name, cause)
            return self._build_invalid_response_failure("a body that is not JSON")
        if not isinstance(payload, dict):
            return self._build_invalid_response_failure("JSON that is not an object")
        return payload

    def _build_http_failure(self, status: int, headers: Mapping[str, str], body: bytes) -> Failure:
        failure = build_status_failure(self._name, status, headers)
        if not (detail := platform.parse_error_detail(body)):
            return failure
        failure = msgspec.structs.replace(failure, message=f"{failure.message} {detail}")
        match jsonio.decode(body):
            case {"reason": str(reason)} if reason in tuple(Reason) and status != 429:
                # A mesh has already made every safe attempt, so its failure is final.
                return Failure(Reason(reason), detail, Fault.ANSWERED, details=failure.details)
        return failure

    def _build_invalid_response_failure(self, description: str) -> Failure:
        message = f"Upstream {self._name!r} returned {description}."
        return Failure(Reason.TOOL_ERROR, message, Fault.ANSWERED, ("Check its base URL.",))


def _build_success(value: Any, warnings: object = None) -> Success:
    messages = tuple(map(str, warnings)) if isinstance(warnings, list) else ()
    return Success(JsonResult(jsonio.encode(value)), warnings=messages)
