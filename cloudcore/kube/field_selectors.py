"""The field selector for one name. A list with it stands in for a get, and needs only the right to list."""

import re

BY_NAME = "metadata.name="
NOT_SUPPORTED = (400, 422)  # an aggregated API server may answer such a list with these


def by_name(name: str) -> str:
    """The names of some kinds, such as Role, may hold the characters that have a meaning in a selector."""
    return BY_NAME + re.sub(r"([\\,=])", r"\\\1", name)
