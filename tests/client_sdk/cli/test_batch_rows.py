"""The input of `tu batch`, as people and programs save it."""

import csv
import io
import json
import random
import sys
import tracemalloc

import pytest

from mesh_core.errors import ConfigError
from mesh_core.limits import MAX_MESSAGE_BYTES
from tooluniverse.cli.arguments import parse_arguments
from tooluniverse.cli.batch.rows import read_rows

STRING, INTEGER, NUMBER = ({"type": name} for name in ("string", "integer", "number"))
BOOLEAN, ARRAY, OBJECT = ({"type": name} for name in ("boolean", "array", "object"))
SCHEMA = {
    "properties": {
        "sample_id": STRING,
        "count": INTEGER,
        "dose": NUMBER,
        "active": BOOLEAN,
        "tags": ARRAY,
        "note": STRING,
    },
    "required": ["sample_id"],
}
CLEAN_ARGUMENTS = [{"sample_id": "007", "count": 3}, {"sample_id": "b", "count": 4}]


@pytest.fixture
def read_file(tmp_path):
    """Returns the source, with its rows in `.rows`."""

    def read(content, schema=SCHEMA, name="input.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with read_rows(str(path), schema) as source:
            source.rows = list(source)
        assert [row.index for row in source.rows] == list(range(source.row_count))
        return source

    return read


def list_arguments(source):
    return [row.error or row.arguments for row in source.rows]


def build_cell_schema(parameter):
    definitions = {"level": {"enum": [1, 2]}, "code": STRING}
    return {"properties": {"value": parameter}, "$defs": definitions}


def format_csv(rows, **options):
    text = io.StringIO(newline="")
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("name", ["input.csv", "input.txt"])
@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("\ufeffSample ID;COUNT\r\n007;3\r\n;\r\n\r\nb;4\r\n", None),
        ("sample_id\tcount\r007\t3\rb\t4", None),
        ("sep=;\nsample_id;count\n007;3\nb;4\n", None),
        ('count, sampleId\n3, "007"\n4, b\n', None),
        ("sample_id,count,,\n007,3,,\nb,4\n,,,\n", None),
        ("sample_id,count\n007,3,\nb,4,\n", None),
        ("[Draft] Samples, May;;\n\nsample_id;count;\n007;3;\nb;4;\n", "Line 1: Skipped '[Draft]"),
        ("Note,by Ann\nsample_id,count\n007,3\nb,4\n", "Line 1: Skipped 'Note,by Ann'"),
        ('"Title of\ntwo lines",\nsample_id,count\n007,3\nb,4\n', "Line 1: Skipped"),
        (",sample_id,count\n0,007,3\n1,b,4\n", "Line 2 and 1 more: Ignored the row number"),
    ],
)
def test_saved_csv_gives_the_calls_of_a_clean_file(read_file, name, content, warning):
    source = read_file(content, name=name)
    assert list_arguments(source) == CLEAN_ARGUMENTS
    assert source.digest == read_file("sample_id,count\n007,3\nb,4\n").digest
    assert source.warnings[0].startswith(warning) if warning else not source.warnings


@pytest.mark.parametrize(
    ("parameter", "cell", "expected"),
    [
        (STRING, "007", "007"),
        (STRING, "TRUE", "TRUE"),
        (STRING, "[1]", "[1]"),
        ({"$ref": "#/$defs/code"}, "true", "true"),
        ({"$ref": "#/$defs/level"}, "2", 2),
        ({"type": ["integer", "string"]}, "007", "007"),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "NULL", None),
        ({"anyOf": [INTEGER, {"const": "auto"}]}, "5", 5),
        ({"anyOf": [INTEGER, {"const": "auto"}]}, "auto", "auto"),
        ({"anyOf": [STRING, ARRAY]}, '["a"]', ["a"]),
        ({"enum": ["1", "2"]}, " 1", "1"),
        (INTEGER, "3.0", 3),
        (INTEGER, "1e+05", 100_000),
        (INTEGER, "1,234,567", 1_234_567),
        (INTEGER, "\N{MINUS SIGN}4", -4),
        (INTEGER, f"{10**30 + 1}.0", 10**30 + 1),
        (NUMBER, "3", 3),
        (NUMBER, str(2**53 + 1), 2**53 + 1),
        (NUMBER, "1.234", 1.234),
        (NUMBER, "0,125", 0.125),
        (NUMBER, "1.234,5", 1234.5),
        (NUMBER, "1\N{NO-BREAK SPACE}234,5", 1234.5),
        (NUMBER, "1,5E-03", 0.0015),
        (BOOLEAN, "FALSE", False),
        (BOOLEAN, "1", True),
        (OBJECT, '{"a": [1]}', {"a": [1]}),
    ],
)
def test_schema_decides_the_type_of_a_cell(read_file, parameter, cell, expected):
    source = read_file(format_csv([["value"], [cell]]), build_cell_schema(parameter))
    assert repr(list_arguments(source)) == repr([{"value": expected}])


@pytest.mark.parametrize(
    ("parameter", "cell", "cause"),
    [
        (NUMBER, "1,234", "is ambiguous"),
        (INTEGER, "1.000", "is ambiguous"),
        (INTEGER, "3.5", "must be an integer"),
        (INTEGER, "1.23457E+15", "must be an integer"),
        (NUMBER, "NaN", "must be a number"),
        (NUMBER, "1e999", "must be a number"),
        (NUMBER, "1,2,3", "must be a number"),
        (NUMBER, "\x1b[31m", r"'\x1b[31m'"),
        ({"anyOf": [NUMBER, ARRAY]}, "1,5", "a number or a JSON array"),
        (BOOLEAN, "WAHR", "true or false"),
        (ARRAY, "['a']", "JSON array"),
    ],
)
def test_unconvertible_cell_is_a_row_error(read_file, parameter, cell, cause):
    (row,) = read_file(format_csv([["value"], [cell]]), build_cell_schema(parameter)).rows
    assert cause in row.error


@pytest.mark.parametrize(
    ("cells", "other_dose", "expected"),
    [
        (";1,234", "0,5", {"dose": 1.234}),
        (";1.234", "0.5", {"dose": 1.234}),
        ("1.234;", "0,5", {"count": 1234}),
        ("1,234;", "0.5", {"count": 1234}),
        (";1.234", "0,5", None),
        (";1,234", "0.5", None),
        (";1.234", "5", None),
    ],
)
def test_other_numbers_decide_the_decimal_mark(read_file, cells, other_dose, expected):
    row = read_file(f"sample_id;count;dose\na;{cells}\nb;;{other_dose}\n").rows[0]
    assert row.arguments == {"sample_id": "a"} | expected if expected else "ambiguous" in row.error


def test_empty_cell_is_omitted_null_or_an_error(read_file):
    properties = {"a": STRING, "b": {"type": ["string", "null"]}, "c": STRING}
    schema = {"properties": properties, "required": ["a", "b"]}
    first, second = read_file("a,b,c\nx,, \n,y,z\n", schema).rows
    assert first.arguments == {"a": "x", "b": None}
    assert "required parameter 'a' is empty" in second.error


def test_parameter_that_one_alternative_requires_is_optional(read_file):
    alternatives = [{"properties": {name: INTEGER}, "required": [name]} for name in "ab"]
    assert list_arguments(read_file("a,b\n1,\n,2\n", {"anyOf": alternatives})) == [
        {"a": 1},
        {"b": 2},
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x", "has 1 cell, but the header has 2"),
        ("x,y,z", "has 3 cells"),
        ("Smith, John,", "has 3 cells"),
        ('"x,y', "not closed"),
        ('x,"y', "not closed"),
        ('"x"y,z', "after its closing quote"),
        ("sample_id,note", "repeats the header"),
        ("x,\0", "NUL"),
    ],
)
@pytest.mark.parametrize("next_note", ["n", "a,b", "a\nb"])
def test_bad_row_does_not_affect_the_others(read_file, line, cause, next_note):
    source = read_file(f'sample_id,note\n"a\nb",\n\n{line}\nc,\n' + format_csv([["d", next_note]]))
    assert [row.line_number for row in source.rows] == [2, 5, 6, 7]
    assert cause in source.rows.pop(1).error
    expected = [{"sample_id": "a\nb"}, {"sample_id": "c"}, {"sample_id": "d", "note": next_note}]
    assert list_arguments(source) == expected


def test_total_row_is_not_run(read_file):
    assert "total" in read_file("sample_id;dose\na;1,5\nb;2\nTotal;3,5\n").rows[2].error
    assert not read_file("sample_id;dose\na;1,5\nb;2\nTotal;9\n").rows[2].error


@pytest.mark.parametrize(
    ("content", "schema", "warning"),
    [
        ('sample_id,note\na,"x\nb,y\nc,5"\n', SCHEMA, "Line 2: A quoted cell spans lines"),
        (
            "sample_id\n a\nb\nc \n",
            SCHEMA,
            "Line 2 and 1 more: A cell in column 'sample_id' starts",
        ),
        ("sample_id\n#N/A\n1.23457E+15\n", SCHEMA, "Line 2 and 1 more: A cell in column"),
        ("Sample ID\nsample id\na\n", SCHEMA, "Line 2: The row equals the header"),
        ("a,Remarks\nx,y\n", {"properties": {"a": STRING}}, "Line 1: Column 'Remarks' is not a"),
        ("a\n1\n", {"properties": {"a": {}}}, "Line 1: Column 'a' has no type"),
    ],
)
def test_doubtful_reading_has_a_warning(read_file, content, schema, warning):
    (actual,) = read_file(content, schema).warnings
    assert actual.startswith(warning)


def test_extra_column_is_passed_only_if_the_schema_allows_it(read_file):
    schema = {"properties": {"a": STRING}}
    assert list_arguments(read_file("a;b\n1;2\n", schema)) == [{"a": "1"}]
    schema["additionalProperties"] = INTEGER
    assert list_arguments(read_file("a;b\n1;2\n", schema)) == [{"a": "1", "b": 2}]
    assert list_arguments(read_file("Title\na;b\n1;2\n", {})) == [{"a": "1", "b": "2"}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "007,3\n008,4\n", "line 1: '007,3' is not a header"),
        ("a.csv", "word\n" + "a\n" * 9 + "sample_id\nb\n", "'word' is not a header"),
        ("a.csv", "sample_id,cuont\na,1\n", "Did you mean 'count'"),
        ("a.csv", "sample_id,Sample-ID\na,b\n", "repeats column 1"),
        ("a.csv", "count\n1\n", "required parameter 'sample_id'"),
        ("a.csv", 'sample_id\n"a\nb\n', "line 2: A cell starts with a quote"),
        ("a.csv", 'sample_id,note\na,"one\ntwo, "2" or\nso, three"\n', "line 2: A cell starts"),
        ("a.csv", 'sample_id,note\na,"one "1" and\ntwo, three"\n', "line 2: A cell has text"),
        ("a.csv", '{"sample_id": "a"}\n', "contains JSON"),
        ("a.csv", "sample_id\na\nMüller\n".encode("cp1252"), "line 3 has the byte 0xFC"),
        ("a.csv", "sample_id\na\n".encode("utf-16"), "UTF-16"),
        ("a.xlsx", b"PK\x03\x04\x14\0", "workbook"),
        ("a.json", '[{"a": 1}, {"a": 2}]', "is a JSON array"),
        ("a.txt", '[\n{"a": 1}\n]', "is a JSON array"),
        ("a.json", json.dumps({"a": [{}]}, indent=1), "spans several lines"),
        ("a.jsonl", "sample_id\na\n", "use the extension .csv"),
    ],
)
def test_invalid_file_is_refused_with_its_cause(read_file, name, content, cause):
    with pytest.raises(ConfigError) as raised:
        read_file(content, name=name)
    assert cause in str(raised.value)


@pytest.mark.parametrize("name", ["input.jsonl", "input"])
@pytest.mark.parametrize("bad_line", ["oops", "{", '{"a": [', "[1]", '{"a": NaN}'])
def test_json_lines_keep_values_and_line_numbers(read_file, name, bad_line):
    arguments = {"big": 10**40 + 1, "whole": 1.0, "small": 5e-324, "text": "a\u2028b"}
    line = json.dumps(arguments, ensure_ascii=False)
    bad_row, row = read_file(f"\ufeff{bad_line}\r\n \r\n{line}", name=name).rows
    assert (bad_row.line_number, bool(bad_row.error)) == (1, True)
    assert (row.line_number, repr(row.arguments)) == (3, repr(arguments))


@pytest.mark.parametrize("content", ["", "\ufeff\n", ",,\n", "sample_id\n"])
def test_file_without_data_has_no_rows(read_file, content):
    assert read_file(content).row_count == 0


def test_digest_changes_with_any_value_order_or_bad_row(read_file):
    bodies = ["a,1\nb,2", "b,2\na,1", "a,1\nb,3", "a,1", "a,1\nb,x", "a,1\nb,y"]
    assert len({read_file(f"sample_id,count\n{body}").digest for body in bodies}) == len(bodies)


def test_stdin_can_be_iterated_concurrently(monkeypatch):
    text = "sample_id\n" + "".join(f"{index:0200}\n" for index in range(1000))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    with read_rows("-", SCHEMA) as source:
        assert sum(first == second for first, second in zip(source, source, strict=True)) == 1000


def test_edit_during_a_run_does_not_change_the_rows(tmp_path):
    path = tmp_path / "input.csv"
    path.write_text("sample_id\na\n")
    with read_rows(str(path), SCHEMA) as source:
        path.write_text("sample_id\nb\n")
        assert [row.arguments for row in source] == [{"sample_id": "a"}]


def test_key_value_pairs_follow_references():
    schema = build_cell_schema({"$ref": "#/$defs/code"})
    assert parse_arguments(["value=true", "other=true"], schema) == {"value": "true", "other": True}


def generate_arguments(rng):
    def generate_text():
        return f"{''.join(rng.choices('a0é字,;\t\n" |', k=rng.randrange(6)))}x".lstrip()

    optional = {
        "count": rng.randrange(-(10**25), 10**25),
        "dose": rng.uniform(-1, 1) * 10.0 ** rng.randrange(-20, 20),
        "active": rng.random() < 0.5,
        "tags": [generate_text(), rng.random()],
        "note": generate_text(),
    }
    return {"sample_id": generate_text()} | {
        k: v for k, v in optional.items() if rng.random() < 0.7
    }


def generate_csv(rng, all_arguments):
    names = rng.sample(list(SCHEMA["properties"]), k=len(SCHEMA["properties"]))
    padding, decimal_mark = [""] * rng.randrange(3), rng.choice(".,")

    def format_cell(value):
        if isinstance(value, float):
            return repr(value).replace(".", decimal_mark)
        return json.dumps(value) if isinstance(value, list) else value

    rows = [["Results; May, 2026"]] * rng.randrange(2)
    rows.append([rng.choice([name, name.upper(), f" {name.title()} "]) for name in names] + padding)
    for arguments in all_arguments:
        rows += [[""] * rng.randrange(8)] * rng.randrange(2)
        rows.append([format_cell(arguments.get(name, "")) for name in names] + padding)
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    text = format_csv(rows, delimiter=rng.choice(",;\t"), quoting=quoting, lineterminator="\n")
    return rng.choice(["", "\ufeff"]) + text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))


def test_generated_csv_equals_its_json_lines(read_file):
    for seed in range(80):
        rng = random.Random(seed)
        expected = [generate_arguments(rng) for _ in range(rng.randrange(1, 6))]
        source = read_file(generate_csv(rng, expected), name=rng.choice(["a.csv", "a.txt"]))
        assert list_arguments(source) == expected, seed
        json_lines = "\n".join(map(json.dumps, expected))
        assert source.digest == read_file(json_lines, name="a.txt").digest, seed


def test_stray_quotes_never_drop_a_row_silently(read_file):
    for seed in range(150):
        rng = random.Random(seed)
        lines = [f"id{index},note{index}" for index in range(6)]
        damaged_indexes = rng.sample(range(6), k=rng.randrange(1, 4))
        for index in damaged_indexes:
            offset = rng.choice([0, 1, 3, 4, len(lines[index])])
            lines[index] = f'{lines[index][:offset]}"{lines[index][offset:]}'
        try:
            source = read_file("\n".join(["sample_id,note", *lines]))
        except ConfigError as error:
            assert "quote" in str(error), seed
            continue
        if source.row_count < len(lines):
            messages = source.warnings + [row.error or "" for row in source.rows]
            assert any("A quoted cell" in message for message in messages), seed
            continue
        for index in set(range(6)) - set(damaged_indexes):
            expected = {"sample_id": f"id{index}", "note": f"note{index}"}
            assert source.rows[index].arguments == expected, seed


def test_random_text_gives_rows_or_a_config_error(read_file):
    tokens = [*'",,;\t\n\n\r {}[]1.-e\0\ufeff', "sample_id", "dose", "sep=", "Total", "1,234"]
    for seed in range(200):
        rng = random.Random(seed)
        text = rng.choice(["", "sample_id,dose\n"]) + "".join(
            rng.choices(tokens, k=rng.randrange(30))
        )
        try:
            source = read_file(text, rng.choice([SCHEMA, {}]), rng.choice(["a.csv", "a.txt"]))
        except ConfigError:
            continue
        line_numbers = [row.line_number for row in source.rows]
        assert line_numbers == sorted(set(line_numbers)), seed


@pytest.mark.slow
@pytest.mark.parametrize("first_lines", ['sample_id,note\n"a,b\n', "{}\n"])
def test_memory_does_not_grow_with_the_row_count(tmp_path, first_lines):
    line = f'{{"note": "{"x" * 300}"}}\n' if first_lines == "{}\n" else f"a,{'x' * 300}\n"
    path = tmp_path / "input"
    path.write_text(first_lines + line * 30_000)
    tracemalloc.start()
    try:
        with read_rows(str(path), SCHEMA) as source:
            assert sum(1 for _ in source) == 30_001
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_line_past_the_message_limit_is_refused(read_file):
    text = "x" * (MAX_MESSAGE_BYTES + 100_000)
    rows = read_file(f'{{"note": "{text}"}}\n{{}}\n', name="a.jsonl").rows
    assert "64 MiB" in rows[0].error
    assert (rows[1].line_number, rows[1].error) == (2, None)
    with pytest.raises(ConfigError, match=r"line 2: .* 64 MiB"):
        read_file(f"sample_id\n{text}\n")
