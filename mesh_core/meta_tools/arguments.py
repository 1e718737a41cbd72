"""The category and pagination arguments that several meta-tools share."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from mesh_core.encoding.jsonio import JsonObject

Categories = Annotated[list[str], Meta(description="Return only tools in these categories.")]
Limit = Annotated[int, Meta(ge=0, le=1_000_000, description="Maximum number of tools to return.")]
Offset = Annotated[int, Meta(ge=0, le=1_000_000, description="Number of tools to skip.")]


class Arguments(Struct, frozen=True, forbid_unknown_fields=True):
    """Base class. A subclass's docstring and annotations become the meta-tool's schema."""


def build_page_info(total: int, limit: int | None, offset: int) -> JsonObject:
    """Returns the pagination keys for a result with `limit` of `total` items, from `offset`."""
    end = total if limit is None else offset + limit
    next_offset = end if end < total else None
    return {"limit": limit, "offset": offset, "has_more": end < total, "next_offset": next_offset}


def select_page(total: int, limit: int | UnsetType, offset: int) -> tuple[slice, JsonObject]:
    """Returns the slice of one page of `total` items, and its pagination keys."""
    if limit is UNSET:
        return slice(offset, None), build_page_info(total, None, offset)
    return slice(offset, offset + limit), build_page_info(total, limit, offset)
