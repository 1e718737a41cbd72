"""Reads every page of an upstream's lists. An error drops only the entries that it affects."""

import asyncio
import re
from dataclasses import dataclass, field

import msgspec

from invoker_service.backends.mcp.messages import METHOD_NOT_FOUND, McpRequestError, Message
from invoker_service.backends.mcp.session import Session
from mesh_core import limits
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.model.upstream import Manifest, UpstreamSpec

_Page = list[msgspec.Raw]
_MAX_PAGES = 10_000
_MAX_DIAGNOSTICS = 100
_REPLACEMENT_CHARACTER = re.compile(rb"\\ufffd|\xef\xbf\xbd")
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entries = msgspec.json.Decoder(_Page | None).decode
_decode_entry = msgspec.json.Decoder().decode
_decode_cursor = msgspec.json.Decoder(str | int | None).decode


class _NamedEntry(msgspec.Struct):
    name: str = ""


@dataclass
class ManifestReader:
    """Reads lists through `session`. Its coroutines raise `McpRequestError`."""

    session: Session
    upstream: UpstreamSpec
    _diagnostics: list[str] = field(default_factory=list)
    # The manifest fields whose listing was interrupted by a failure that may be transient.
    _interrupted: list[str] = field(default_factory=list)

    async def read_manifest(self) -> Manifest:
        return Manifest(
            # Always requested, since some servers omit the `tools` capability.
            tools=await self.read_tools(),
            resources=await self._read_list("resources/list", "resources"),
            resource_templates=await self._read_list(
                "resources/templates/list", "resourceTemplates"
            ),
            prompts=await self._read_list("prompts/list", "prompts"),
            capabilities=self.session.capabilities,
            instructions=self.session.instructions,
            has_sessions=self.session.transport.has_session,
            interrupted=self._interrupted,
            problems=self._diagnostics[:_MAX_DIAGNOSTICS],
        )

    async def read_tools(self) -> list[JsonObject]:
        tools: list[JsonObject] = []
        try:
            await self._read_pages("tools/list", "tools", tools)
        except McpRequestError as error:
            if not tools or error.failure.reason is Reason.TOO_LARGE:
                raise
            self._record_failure("tools/list", "tools", error.failure)
        return tools

    async def _read_list(self, method: str, key: str) -> list[JsonObject]:
        entries: list[JsonObject] = []
        if method.partition("/")[0] in self.session.capabilities:
            try:
                await self._read_pages(method, key, entries)
            except McpRequestError as error:
                self._record_failure(method, key, error.failure)
                if error.failure.reason is Reason.TOO_LARGE:
                    entries.clear()
        return entries

    def _record_failure(self, method: str, key: str, failure: Failure) -> None:
        self._diagnostics.append(f"Its {method} is incomplete. {failure.message[:500]}")
        if failure.fault is not Fault.ANSWERED or "status_code" in (failure.details or ()):
            self._interrupted.append("resource_templates" if key == "resourceTemplates" else key)

    async def _read_pages(self, method: str, key: str, entries: list[JsonObject]) -> None:
        """Appends to `entries`, so that the pages before a failure are retained."""
        cursors: set[str | int] = set()
        cursor: str | int | None = None
        first_page = None
        # These count toward the size limit, since the manifest contains them.
        size = len(jsonio.encode([self.session.capabilities, self.session.instructions]))
        while response := await self._request_page(method, cursor):
            try:
                size += len(response.result)
                # Also checked before parsing, which is expensive.
                self._check_size(len(entries), size, len(cursors))
                members = _decode_members(response.result)
                page = _decode_entries(members.get(key, b"null")) or []
                # An empty cursor is valid, but some servers end a list with it and then restart.
                if cursor == "" and page == first_page:
                    return
                first_page = page if first_page is None else first_page
                self._check_size(len(entries) + len(page), size, len(cursors))
                entries += self._decode_page(method, page, response)
                if (cursor := _decode_cursor(members.get("nextCursor", b"null"))) is None:
                    return
                if cursor in cursors:
                    if cursor == "":
                        return
                    raise ValueError(f"its {method} repeats a page")
            except (TooLargeError, ValueError) as error:
                raise self.session.build_parse_error(error) from None
            cursors.add(cursor)

    async def _request_page(self, method: str, cursor: str | int | None) -> Message | None:
        """Returns None if the page does not exist."""
        name, timeout = self.upstream.name, self.upstream.handshake_timeout
        try:
            async with asyncio.timeout(timeout):
                params: JsonObject = {} if cursor is None else {"cursor": cursor}
                return await self.session.request(method, params, allow_deep=True)
        except McpRequestError as error:
            failure = error.failure
            code = (failure.details or {}).get("code") if failure.fault is Fault.ANSWERED else None
            if (cursor is None and code == METHOD_NOT_FOUND) or (cursor == "" and code):
                return None
            raise
        except TimeoutError:
            message = f"Upstream {name!r} did not respond to {method} within {timeout:g} s."
            next_step = "If the upstream is slow, increase its `handshake_timeout`."
            failure = Failure(Reason.DEADLINE_EXCEEDED, message, Fault.STILL_RUNNING, (next_step,))
            raise McpRequestError(failure) from None

    def _decode_page(self, method: str, page: _Page, response: Message) -> list[JsonObject]:
        if response.repairs:
            names = [_get_name(raw) for raw in page if _REPLACEMENT_CHARACTER.search(raw)]
            location = f" (in {', '.join(names[:10])})" if names else ""
            repairs = " and ".join(response.repairs)
            self._diagnostics.append(f"In its {method}, {repairs}{location}.")
        entries = []
        for raw in page:
            try:
                entry = jsonio.decode(bytes(raw)) if response.is_too_deep else _decode_entry(raw)
            except (TooLargeError, ValueError) as error:
                self._diagnostics.append(f"{_get_name(raw)} is omitted from its {method}: {error}.")
            else:
                # A non-object becomes an entry with no name, which is then reported and skipped.
                entries.append(entry if isinstance(entry, dict) else {})
        return entries

    def _check_size(self, entry_count: int, size: int, page_count: int) -> None:
        max_entries, max_bytes = limits.MAX_TOOLS, limits.MAX_MESSAGE_BYTES
        if self.upstream.owner:
            max_entries, max_bytes = limits.MAX_COMPUTER_TOOLS, limits.MAX_COMPUTER_LISTING_BYTES
        if entry_count > max_entries or size > max_bytes or page_count >= _MAX_PAGES:
            limit = f"{max_entries:,} entries, {_MAX_PAGES:,} pages or {max_bytes >> 20} MiB"
            raise TooLargeError(f"a list that exceeds the limit of {limit}")


def _get_name(entry: msgspec.Raw) -> str:
    try:
        return f"{msgspec.json.decode(entry, type=_NamedEntry).name!r:.100}"
    except ValueError:
        return "An unnamed entry"
