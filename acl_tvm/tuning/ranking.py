"""Picks the next candidate to time, with a model that learns how the schedules' own estimates are wrong."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from acl_tvm.errors import Error
from acl_tvm.spec import Array
from acl_tvm.tuning.space import Candidate

try:
    import xgboost
except ImportError:
    raise Error("tuning needs xgboost; install acl_tvm's extra `tune`, or: pip install xgboost") from None

_FIRST_TRIALS = 4  # before there is anything to learn from
_EXPLORE_EVERY = 4
_WORST = math.log(4)  # beyond this much slower than the best, estimates and times are all just bad
_ROUNDS = 30
_TREES = {
    "max_depth": 3,
    "eta": 0.25,
    "subsample": 0.8,
    "colsample_bynode": 0.6,
    "min_child_weight": 0,
    "nthread": 1,
}


def pick(
    pool: Sequence[Candidate],
    seconds: Mapping[Candidate, float],
    busy: Collection[Candidate] = (),
    seed: int = 0,
) -> Candidate | None:
    """Return an untried candidate, given the times of others (infinite for a failure)."""
    tried = dict.fromkeys([*seconds, *busy])
    untried = [candidate for candidate in pool if candidate not in tried]
    if not untried:
        return None
    known = {candidate.schedule for candidate in tried}
    if unseen := [candidate for candidate in untried if candidate.schedule not in known]:
        return min(unseen, key=lambda candidate: candidate.estimate)  # each schedule first shows its best guess
    random, count = np.random.default_rng([seed, len(tried)]), len(tried)
    features = _features([*tried, *untried])
    scores = prior = _capped(np.log([max(candidate.estimate, 1) for candidate in [*tried, *untried]]))
    if len(seconds) >= _FIRST_TRIALS:
        scores = prior + _errors(np.column_stack([features, prior]), prior, list(seconds.values()), random)
    ranked = np.argsort(scores[count:] + random.normal(0, 1e-3, len(untried)))
    if count >= _FIRST_TRIALS and count % _EXPLORE_EVERY:
        return untried[ranked[0]]
    # Of the promising ones, take that which is least like anything tried.
    promising = random.permutation(ranked[: min(len(ranked) // 2 + 1, 100)])
    distances = (features[count + promising, None] != features[:count]).sum(2)
    return untried[promising[distances.min(1).argmax()]]


def _errors(features: Array, prior: Array, seconds: Sequence[float], random: np.random.Generator) -> Array:
    """Learn log(time / estimate) from the first rows, and predict it for all."""
    times, count = _capped(np.log(seconds)), len(seconds)
    errors = times - prior[:count]
    weights = 2 * np.exp(times.min() - times)  # it is the fast ones that must be put in the right order
    data = xgboost.DMatrix(features[:count], errors, weight=weights, nthread=1)
    options = _TREES | {"base_score": errors.mean(), "seed": random.integers(1 << 30)}
    return np.asarray(xgboost.train(options, data, _ROUNDS).inplace_predict(features))


def _capped(logarithms: Array) -> Array:
    return np.asarray(np.minimum(logarithms, np.nan_to_num(logarithms.min(), posinf=0) + _WORST))


def _features(candidates: Sequence[Candidate]) -> Array:
    rows = []
    for candidate in candidates:
        row = {f"schedule={candidate.schedule.name}": 1, "thread limit": candidate.threads}
        for knob, value in candidate.knobs.items():
            row |= {f"{knob}={value}": 1} if isinstance(value, str) else {knob: value}
        rows.append(row)
    columns = sorted({column for row in rows for column in row})
    return np.array([[row.get(column, 0) for column in columns] for row in rows], "float32")
