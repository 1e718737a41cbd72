"""Ranked search over the tools: BM25 with Porter stemming, by SQLite's full-text index."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Sequence

from cachetools import LRUCache

from invoker_service.catalog.tool import Tool
from invoker_service.catalog.tool_index import ToolIndex
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.interfaces.invoker import SearchResult
from mesh_core.model.principal import Principal

# Matches between `DNA` and `Sequence`, and between `get` and `Gene`.
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_WORD = re.compile(r"[^\W_]+")
_STOP_WORDS = frozenset(
    ("a", "an", "and", "are", "as", "at", "be", "by", "for", "from", "how", "i", "in", "is", "it")
) | {"me", "my", "of", "on", "or", "that", "the", "this", "to", "what", "with"}
_MAX_QUERY_TERMS = 32
_MAX_CACHED_MASKS = 256

_TOKENIZER = "tokenize = 'porter unicode61 remove_diacritics 2'"
_CREATE_SQL = f"CREATE VIRTUAL TABLE tools USING fts5(name, description, parameters, {_TOKENIZER})"
_INSERT_SQL = "INSERT INTO tools (rowid, name, description, parameters) VALUES (?, ?, ?, ?)"
_IS_VISIBLE = "(:mask IS NULL OR substr(:mask, rowid, 1) = x'01')"
_MATCH_CLAUSE = f"FROM tools WHERE tools MATCH :match AND {_IS_VISIBLE}"
_ORDER_CLAUSE = "ORDER BY bm25(tools, 4, 1, 0.5), rowid"
_COUNT_SQL = f"SELECT count(*) {_MATCH_CLAUSE}"
_RANK_SQL = f"SELECT rowid {_MATCH_CLAUSE} {_ORDER_CLAUSE} LIMIT :limit OFFSET :skip"


class SearchIndex:
    """Built on the first search. Later searches reindex only the tools that changed."""

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        # The SDK discards its invoker without calling `close` if it never started an event loop.
        weakref.finalize(self, self._db.close).atexit = False
        self._db.execute(_CREATE_SQL)
        self._lock = threading.Lock()
        self._tool_index: ToolIndex | None = None
        self._rows: dict[Tool, int] = {}
        self._tools: dict[int, Tool] = {}
        self._last_row = 0
        self._masks = LRUCache[tuple[Principal, int], bytearray](_MAX_CACHED_MASKS)

    def search(
        self,
        tool_index: ToolIndex,
        query: str,
        principal: Principal,
        limit: int = 10,
        offset: int = 0,
        categories: Sequence[str] = (),
    ) -> SearchResult:
        terms = list(dict.fromkeys(_WORD.findall(_split_camel_case(query[:2000]).lower())))
        terms = [word for word in terms if word not in _STOP_WORDS] or terms
        if not terms:
            return SearchResult(0, [])
        match = " OR ".join(f'"{word}"' for word in terms[:_MAX_QUERY_TERMS])
        with self._lock:
            self._update_rows(tool_index)
            mask = self._get_visibility_mask(principal, frozenset(categories))
            sql_params: JsonObject = {"match": match, "mask": mask if 0 in mask else None}
            [total] = self._db.execute(_COUNT_SQL, sql_params).fetchone()
            sql_params |= {"limit": max(0, limit), "skip": offset}
            tools = [self._tools[row] for (row,) in self._db.execute(_RANK_SQL, sql_params)]
        return SearchResult(total, tool_index.get_configs(tools, principal))

    def _get_visibility_mask(self, principal: Principal, categories: frozenset[str]) -> bytearray:
        """Returns one byte per row, 1 if visible. Rows are immutable, so each is computed once."""

        def is_visible(tool: Tool) -> bool:
            is_selected = not categories or tool.spec.category in categories
            return is_selected and principal.can_use(tool.spec)

        # Keyed by the hash of `categories`, since a request can name any number of them.
        mask = self._masks.setdefault((principal, hash(categories)), bytearray())
        new_rows = range(len(mask) + 1, self._last_row + 1)
        mask.extend(row in self._tools and is_visible(self._tools[row]) for row in new_rows)
        return mask

    def _update_rows(self, tool_index: ToolIndex) -> None:
        if tool_index is self._tool_index:
            return
        tools = set(tool_index.tools.values())
        removed_rows = [self._rows.pop(tool) for tool in self._rows.keys() - tools]
        added_tools = sorted(tools - self._rows.keys(), key=lambda tool: tool.spec.name)
        rows = dict(enumerate(added_tools, self._last_row + 1))
        with self._db:
            self._db.executemany("DELETE FROM tools WHERE rowid = ?", [(r,) for r in removed_rows])
            values = ((row, *_get_column_values(tool)) for row, tool in rows.items())
            self._db.executemany(_INSERT_SQL, values)
        for row in removed_rows:
            del self._tools[row]
        self._tools |= rows
        self._rows |= {tool: row for row, tool in rows.items()}
        self._tool_index, self._last_row = tool_index, self._last_row + len(rows)

    def close(self) -> None:
        with self._lock:
            self._db.close()


def _get_column_values(tool: Tool) -> tuple[str, str, str]:
    spec = tool.spec
    parameters = " ".join(map(str, spec.schema.get("properties") or ()))
    description = str(spec.config.get("description") or "")
    return _split_camel_case(spec.name), description, _split_camel_case(parameters)


def _split_camel_case(text: str) -> str:
    """Appends the camel-case parts, so `UniProt` matches `uniprot` and `getGene` matches `gene`."""
    words = filter(_CAMEL_CASE_BOUNDARY.search, _WORD.findall(text))
    return " ".join([text, *(_CAMEL_CASE_BOUNDARY.sub(" ", word) for word in words)])
