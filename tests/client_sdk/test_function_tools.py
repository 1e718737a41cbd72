import datetime
import enum
import importlib
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal, Optional

import jsonschema_rs
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.sdk import build_call, get_error_reason
from tooluniverse import register_tool, remote_tool
from tooluniverse.authoring.type_hints import read_parameters
from tooluniverse.exceptions import ConfigError

if TYPE_CHECKING:
    from pandas import DataFrame as Frame


class Strand(enum.Enum):
    PLUS = "+"
    MINUS = "-"


@dataclass
class Span:
    start: int
    end: int


class Gene(pydantic.BaseModel):
    symbol: str
    exons: list[Span] = []
    parent: Gene | None = None

    @pydantic.field_validator("symbol")
    @classmethod
    def validate_uppercase(cls, symbol):
        assert symbol.isupper(), "symbols are upper case"
        return symbol


def build_hint_schema(hint):
    def accept_value(value):
        pass

    accept_value.__annotations__["value"] = hint
    return read_parameters(accept_value).schema


def test_decorator_returns_the_function_unchanged_and_registers_a_tool(universe):
    def score_sequence(sequence: str, cutoff: float = 0.5) -> dict:
        """Scores a sequence.

        This paragraph is not part of the description.
        """
        return {"hit": len(sequence) / 10 > cutoff}

    assert remote_tool(score_sequence) is score_sequence
    result = universe.tools.score_sequence(sequence="ACGTAC")
    assert result == score_sequence("ACGTAC") == {"hit": True}
    config = universe.all_tool_dict["score_sequence"]
    assert config["description"] == "Scores a sequence."
    assert "mcp_annotations" not in config
    assert config["parameter"] == {
        "type": "object",
        "properties": {
            "sequence": {"type": "string"},
            "cutoff": {"type": "number", "default": 0.5},
        },
        "required": ["sequence"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        (Optional[str], {"type": ["string", "null"]}),  # noqa: UP045
        ("int | None", {"type": ["integer", "null"]}),
        (Literal["a", "b"], {"type": "string", "enum": ["a", "b"]}),
        (list[bool], {"type": "array", "items": {"type": "boolean"}}),
        (dict[str, Any], {"type": "object"}),
        (set[int], {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}),
        (Annotated[str, "A symbol."], {"type": "string", "description": "A symbol."}),
        (Annotated[int, pydantic.Field(ge=1)], {"type": "integer", "minimum": 1}),
        ("OnlyForTypeCheckers", {}),
        (type("Opaque", (), {}), {}),
    ],
)
def test_hints_become_schemas(hint, expected):
    assert build_hint_schema(hint)["properties"]["value"] == expected


def test_type_checking_import_affects_only_the_hint_that_uses_it(universe):
    @remote_tool
    def get_head(
        rows: Annotated[int, pydantic.Field(ge=1)], of: list[Frame] | None = None
    ) -> Frame:
        return rows

    @register_tool("Tail", config={"name": "get_name"})
    class Tail:
        def __init__(self, tool_config: Frame):
            self.name = tool_config["name"]

        def run(self, arguments: Frame) -> Frame:
            return self.name

    assert (universe.tools.get_head(rows=2), universe.tools.get_name()) == (2, "get_name")
    assert universe.all_tool_dict["get_head"]["parameter"]["properties"] == {
        "rows": {"type": "integer", "minimum": 1},
        "of": {"default": None},
    }


HINTS = st.recursive(
    st.sampled_from([str, int, bool, Literal["a", 1], Literal[None, "b"]]),
    lambda inner: (
        inner.map(lambda hint: list[hint])
        | inner.map(lambda hint: dict[str, hint])
        | st.tuples(inner, inner).map(lambda pair: pair[0] | pair[1] | None)
    ),
    max_leaves=4,
)
VALUES = st.recursive(
    st.sampled_from([None, "a", "b", "c", 2]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=3,
)


@given(HINTS, VALUES)
def test_native_schema_is_equivalent_to_pydantic_schema(hint, value):
    pydantic_schema = pydantic.TypeAdapter(hint).json_schema()
    native_schema = build_hint_schema(hint)["properties"]["value"]
    assert jsonschema_rs.is_valid(native_schema, value) == jsonschema_rs.is_valid(
        pydantic_schema, value
    )


def test_arguments_are_converted_to_the_hinted_types(universe):
    @remote_tool
    def convert_arguments(
        gene: Gene,
        span: Span,
        day: datetime.date,
        pair: tuple[int, Decimal],
        times: int,
        strand: Strand = Strand.PLUS,
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
    ):
        return gene, span, day, pair, list(range(times)), strand, tags

    gene = {"symbol": "TP53", "exons": [{"start": 1, "end": 2}], "parent": {"symbol": "P"}}
    arguments = {"span": {"start": 3, "end": 4}, "day": "2020-02-29", "pair": [1, "0.1"]}
    assert universe.tools.convert_arguments(gene=gene, **arguments, times=2.0, strand="-") == (
        Gene(symbol="TP53", exons=[Span(1, 2)], parent=Gene(symbol="P")),
        Span(3, 4),
        datetime.date(2020, 2, 29),
        (1, Decimal("0.1")),
        [0, 1],
        Strand.MINUS,
        [],
    )
    rejection = universe.tools.convert_arguments(gene={"symbol": "tp53"}, **arguments, times=0)
    assert get_error_reason(rejection) == "invalid_arguments"
    assert "gene.symbol" in rejection["error"]


def test_options_become_settings_and_hints(universe):
    failures = [TimeoutError()]

    @remote_tool(name="look_up", idempotent=True, read_only=True, timeout=30, test_examples=[{}])
    async def fail_once():
        if failures:
            raise failures.pop()
        return "found"

    call_result = universe.run(build_call("look_up"), explain=True)
    assert (call_result.result, call_result.report.attempts) == ("found", 2)
    hints = universe.all_tool_dict["look_up"]["mcp_annotations"]
    assert hints == {"idempotentHint": True, "readOnlyHint": True}
    assert universe.all_tool_dict["look_up"]["test_examples"] == [{}]
    with pytest.raises(TypeError, match="Did you mean 'timeout'"):
        remote_tool(timeuot=1)(fail_once)
    with pytest.raises(ConfigError, match="retries"):
        remote_tool(retries=-1)(fail_once)


@pytest.mark.parametrize(
    "function",
    [
        lambda *values: None,
        lambda **options: None,
        lambda value, /: None,
        lambda self: None,
        lambda default=object(): None,  # noqa: B008
        lambda: (yield),
        Span,
    ],
)
def test_unsupported_signature_is_rejected(function):
    with pytest.raises(TypeError):
        remote_tool(function)


def test_duplicate_name_is_rejected_but_a_notebook_cell_can_be_rerun(universe):
    for number in (1, 2):
        source = f"@remote_tool\ndef get_version(): return {number}"
        cell = compile(source, f"<cell {number}>", "exec")
        exec(cell, {"remote_tool": remote_tool, "__name__": "notebook"})
        universe.load_tools()
        assert universe.tools.get_version() == number
    with pytest.raises(ValueError, match="already a tool named 'get_version'"):
        remote_tool(name="get_version")(lambda: 3)


def test_python_objects_are_passed_to_a_local_tool_unchanged(universe):
    @remote_tool
    def echo_values(cutoff: float, values: list[int], span: Span, anything):
        return cutoff, values, span, anything

    arguments = {
        "cutoff": np.float64(0.5),
        "values": np.arange(2),
        "span": Span(1, 2),
        "anything": object(),
    }
    received_values = universe.tools.echo_values(**arguments)
    assert all(a is b for a, b in zip(received_values, arguments.values(), strict=True))
    result = universe.tools.echo_values(**arguments | {"cutoff": np.arange(2)})
    assert get_error_reason(result) == "invalid_arguments"


async def test_rerun_cell_replaces_the_loaded_tool_and_its_cached_results(universe):
    cell = "@remote_tool\ndef get_version() -> int:\n    return {}"
    notebook = {"__name__": "notebook", "remote_tool": remote_tool}
    for version in (1, 2):
        exec(compile(cell.format(version), f"<cell {version}>", "exec"), notebook)
        assert await universe.tools.get_version(use_cache=True) == version
    exec(compile(cell.format(3), "<cell 3>", "exec"), notebook)
    assert universe.run_one_function({"name": "get_version"}) == 3


def test_a_module_can_be_edited_and_reloaded(universe, tmp_path, monkeypatch):
    source = "import tooluniverse\n{}@tooluniverse.remote_tool\ndef get_version():\n    return {}"
    (file := tmp_path / "edited_model.py").write_text(source.format("", 1))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited_model")
    assert universe.tools.get_version() == 1
    file.write_text(source.format("\n\n", 2))
    importlib.reload(module)
    assert universe.tools.get_version() == 2


def test_positional_argument_error_lists_the_keywords(universe):
    @remote_tool
    def score_sequence(sequence: str): ...

    with pytest.raises(TypeError, match=r"score_sequence\(sequence=\.\.\.\)"):
        universe.tools.score_sequence("ACGT")
