import pytest

from cloudcore.kube.errors import ApiError


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        ('User "cloudcore" cannot patch resource "chillers/status" in API group "lab.example"', True),
        ("ValidatingAdmissionPolicy 'cold' with binding 'cold' denied request: cannot be over 8", False),
    ],
)
def test_a_missing_right_is_told_from_a_denial_by_admission(cause, expected):
    error = ApiError(403, "Forbidden", f'chillers.lab.example "a" is forbidden: {cause}')

    assert error.right_missing == expected
