from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from tooluniverse import remote_tool

# A signal cannot interrupt pydantic, which is native code.
pytestmark = pytest.mark.timeout(60, method="thread")


class And(BaseModel):
    op: Literal["and"]
    terms: list[And | Or] = []


class Or(BaseModel):
    op: Literal["or"]
    terms: list[And | Or] = []


class TaggedAnd(BaseModel):
    op: Literal["and"]
    terms: list[Annotated[TaggedAnd | TaggedOr, Field(discriminator="op")]] = []


class TaggedOr(BaseModel):
    op: Literal["or"]
    terms: list[Annotated[TaggedAnd | TaggedOr, Field(discriminator="op")]] = []


def nest_terms(depth, width=1):
    term = {"op": "or", "terms": [{"op": "or"} for _ in range(width)]}
    for _ in range(depth):
        term = {"op": "and", "terms": [term]}
    return term


def test_argument_with_exponential_conversion_cost_is_rejected(universe):
    @remote_tool
    def get_query_type(query: And | Or):
        return type(query).__name__

    assert universe.tools.get_query_type(query=nest_terms(10)) == "And"
    assert universe.tools.get_query_type(query=nest_terms(2, width=5000)) == "And"
    error = universe.tools.get_query_type(query=nest_terms(50))
    assert error["error_details"]["details"]["reason"] == "invalid_arguments"
    assert "discriminator" in error["error"]


def test_discriminated_union_accepts_deep_nesting(universe):
    @remote_tool
    def get_term_type(query: TaggedAnd):
        return type(query.terms[0]).__name__

    assert universe.tools.get_term_type(query=nest_terms(50)) == "TaggedAnd"
