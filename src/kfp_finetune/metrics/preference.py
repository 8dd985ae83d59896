"""How often a model ranks a good answer above a bad one.

An answer's *margin* says how much a model favours it. For a pair it is the chosen answer's figure
less the rejected one's. That figure is the log-probability less that under a reference model, which
is DPO's implicit reward. Without a reference, it is the mean log-probability of a token.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kfp_finetune.records import Answer

Floats = NDArray[np.float64]

_TIE = 1e-3
"""Margins that differ by less are equal but for rounding. A tie counts as half right."""


def accuracies(margins: Floats, is_good: NDArray[np.bool_] | None = None) -> Floats:
    """Return a score for each row, whose mean is the preference accuracy.

    A pair is right if its margin is positive. Unpaired answers come with ``is_good``, and each good
    one is compared with each bad one, which gives the area under the ROC curve. Their scores are
    that area's pseudo-values, so that resampling them gives DeLong's variance. There are none
    unless both kinds of answer are present.
    """
    if is_good is None:
        return 0.5 + 0.5 * np.sign(margins) * (np.abs(margins) > _TIE)
    if is_good.all() or not is_good.any():
        return np.empty(0)
    good, bad = margins[is_good], margins[~is_good]
    wins, losses = _share_below(good, bad), 1 - _share_below(bad, good)
    area, scores = wins.mean(), np.empty(len(margins))
    scores[is_good] = area + (wins - area) / is_good.mean()
    scores[~is_good] = area + (losses - area) / (~is_good).mean()
    return scores


def accuracies_of(answers: Sequence[Answer]) -> Floats:
    """Apply :func:`accuracies` to held-out turns that have a margin."""
    labels = [each.is_good for each in answers]
    margins = np.array([each.margin for each in answers], float)
    return accuracies(margins, None if None in labels else np.array(labels, bool))


def against_reference(answers: Sequence[Answer], reference: Sequence[Answer]) -> list[Answer]:
    """Measure a model's margins from a reference model's answers to the same turns."""
    theirs = {(each.row, each.turn): each.log_odds for each in reference}

    def margin(answer: Answer) -> float | None:
        other = theirs.get((answer.row, answer.turn))
        return None if other is None or answer.log_odds is None else answer.log_odds - other

    return [each.model_copy(update={"margin": margin(each)}) for each in answers]


def _share_below(values: Floats, others: Floats) -> Floats:
    ordered = np.sort(others)
    below, up_to = ordered.searchsorted(values - _TIE), ordered.searchsorted(values + _TIE, "right")
    return (below + up_to) / (2 * len(others))
