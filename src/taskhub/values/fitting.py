"""Whether a step can take the result before it, as far as annotations tell."""

from __future__ import annotations

from typing import Annotated, Any, get_origin

from taskhub.errors import Failure
from taskhub.values.annotations import alternatives, needs_pydantic
from taskhub.values.fidelity import ARRAYS, SCALARS


def may_fit(given: Any, wanted: Any) -> bool:
    """False only where it is plain that no value of the one annotation is one of the other."""
    return any(
        _may_fit(get_origin(ours) or ours, get_origin(theirs) or theirs)
        for ours in alternatives(given)
        for theirs in alternatives(wanted)
    )


def _may_fit(given: Any, wanted: Any) -> bool:
    if Annotated in (given, wanted) or needs_pydantic(given):
        return True
    if Any in (given, wanted) or not (isinstance(given, type) and isinstance(wanted, type)):
        return True
    if wanted in given.__mro__ or (given, wanted) == (int, float):
        return True
    if wanted.__module__ == "collections.abc" or given is object:
        return given is not Failure
    if given is Failure or wanted in SCALARS:
        return False
    if given is list:
        return issubclass(wanted, ARRAYS)
    # Text or a dict may yet decode to a date or a dataclass.
    return not (given in SCALARS and wanted in (*ARRAYS, dict))
