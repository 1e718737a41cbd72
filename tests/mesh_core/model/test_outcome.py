import re

from mesh_core.model.outcome import Failure, Reason
from tests.support.processes import ROOT


def test_documented_reasons_match_the_code():
    page = (ROOT / "docs/errors.md").read_text()
    documented_rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| (yes|no) \|", page, re.MULTILINE)
    errors = {reason.value: Failure(reason, "").to_dict()["error_details"] for reason in Reason}
    assert documented_rows == [
        (reason, error["type"], "yes" if error["retriable"] else "no")
        for reason, error in errors.items()
    ]
