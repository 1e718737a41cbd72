import re

from hypothesis import given
from hypothesis import strategies as st

from mesh_core.model.tool_names import abbreviate_name, get_portable_name, slugify_name


@given(st.sets(st.text(min_size=1, max_size=100), max_size=8))
def test_portable_names_are_valid_and_distinct(names):
    portable_names = {get_portable_name(name) for name in names}
    assert len(portable_names) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,45}", name) for name in portable_names)


def test_portable_names_are_stable():
    assert [get_portable_name(name) for name in ("a_b", "a.b")] == ["a_b", "a_b_2e7336dc"]


def test_abbreviation_matches_tooluniverse():
    name = "OpenTargets_get_associated_targets_by_disease_efoId"
    assert abbreviate_name(name) == "OpenTargets_get_asso_targ_by_dise_efoI"


def test_slugify_name_normalizes_case_and_separators():
    assert [slugify_name(name) for name in ("My Model", "-my--model-", "???")] == [
        "my_model",
        "my_model",
        "remote",
    ]
