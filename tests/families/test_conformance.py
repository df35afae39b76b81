import pytest

from tests.support.programs import genk8s


@pytest.mark.parametrize("family", ["flowsr", "randar", "vq"])
def test_the_family_passes_the_check(family):
    result = genk8s("check", family, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
