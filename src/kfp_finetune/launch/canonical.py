"""Normalising a Job so that it survives a round trip through Kubernetes' Go types.

Katib reads a trial's Job into those types, writes it out again, and refuses the Experiment if any
field has gone or changed. The Go types omit most empty values, and rewrite quantities.
"""

import math
from typing import Any

from kubernetes.utils import parse_quantity

# These maps have free-form keys, and are omitted if empty. Other empty objects (emptyDir) are not.
_MAPS = {
    "annotations", "labels", "limits", "matchLabels", "nodeSelector", "options", "overhead",
    "requests", "volumeAttributes",
}  # fmt: skip
# Fields for which false or 0 is the same as leaving them out. For the others it is not.
_UNSET_IF_ZERO = {
    "failureThreshold", "hostIPC", "hostNetwork", "hostPID", "hostPort", "initialDelaySeconds",
    "periodSeconds", "readOnly", "stdin", "stdinOnce", "successThreshold", "timeoutSeconds", "tty",
}  # fmt: skip
_SET_IF_EMPTY = ("storageClassName",)
_QUANTITIES = ("sizeLimit", "divisor")


def canonical(value: Any) -> Any:
    """Return an equivalent object that survives the round trip unchanged."""
    if isinstance(value, list):
        return [canonical(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept: dict[str, Any] = {}
    for key, item in value.items():
        if _is_unset(key, item):
            continue
        if key in _QUANTITIES:
            kept[key] = canonical_quantity(str(item))
        elif key == "overhead":
            kept[key] = {name: canonical_quantity(str(each)) for name, each in item.items()}
        else:
            kept[key] = item if key in _MAPS else canonical(item)
    return kept


def canonical_quantity(text: str) -> str:
    """Rewrite a quantity as an integer with the largest suffix: 1024Mi is 1Gi, 1.5G is 1500M."""
    number = math.ceil(parse_quantity(text) * 1000)
    base, suffixes = 1000, ["m", "", "k", "M", "G", "T", "P", "E"]
    if text.endswith("i") and number % (1000 * 1024) == 0:
        number, base, suffixes = number // 1000, 1024, ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
    if not number:
        return "0"
    while number % base == 0 and len(suffixes) > 1:
        number, suffixes = number // base, suffixes[1:]
    return f"{number}{suffixes[0]}"


def _is_unset(key: str, value: Any) -> bool:
    if key in _MAPS or key in _UNSET_IF_ZERO:
        return not value
    return value is None or value == [] or (value == "" and key not in _SET_IF_EMPTY)
