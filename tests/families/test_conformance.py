import json

import pytest

from genk8s_trainers.family import family_names
from tests.support.programs import genk8s


@pytest.mark.parametrize("family", family_names())
def test_the_family_passes_the_check(family):
    findings = json.loads(genk8s("check", family, "--json").stdout)
    assert findings
    # ebm's tiny preset is an energy, whose gradient is taken in the forward pass.
    expected = {"it can be sharded": "refused"} if family == "ebm" else {}
    assert {finding["check"]: finding["result"] for finding in findings if finding["result"] != "ok"} == expected, (
        findings
    )
