"""The tuner: its speed, its search against chance on spaces timed in full, and its gain over the defaults."""

import random
import statistics
import time
from collections.abc import Iterator
from functools import partial

import acl_tvm as acl
from acl_tvm import harness, targets
from acl_tvm.spec import Spec
from acl_tvm.tuning import ranking
from acl_tvm.tuning.session import search
from acl_tvm.tuning.space import Candidate
from bench import clock, real_networks
from bench.cases import draw
from bench.suites import Options, Row

TRIALS = 64
SEEDS = 10


def run(options: Options) -> Iterator[Row]:
    layer = harness.Case(acl.gemm, [Spec((128, 384)), draw(384, 1536)])
    for name, case, trials in (
        ("gemm 128x1536x384", lambda: layer, TRIALS),
        ("gemm 67x53x101", lambda: harness.Case(acl.gemm, [Spec((67, 101)), draw(101, 53)]), TRIALS),
        (
            "conv2d 28x28x128 3x3",
            lambda: harness.Case(acl.conv2d, [Spec((1, 28, 28, 128)), draw(128, 3, 3, 128)], {"padding": 1}),
            TRIALS,
        ),
        (
            "mobilenet_v2",
            lambda: harness.Case(acl.from_onnx(real_networks.path("mobilenet_v2")), []),
            3 * TRIALS,
        ),
    ):
        if options.wants(group := "tuned against default", name):
            job = case()
            with clock.empty_cache():
                start = time.perf_counter()
                tuned = search(job, "host", trials)
                seconds = time.perf_counter() - start
            before, after = (
                sum(x.task.uses * getattr(x.verdict, side) for x in tuned) for side in ("before", "after")
            )
            yield Row(group, name, "clock", "the default", after, before, "s")
            if job.fn is acl.gemm:
                yield Row(f"{TRIALS} trials", name, "clock", "limit", seconds, 120, "s", floor=1)
    for m, n, k in [(196, 96, 384), *options.drawn("space", lambda r: [r.randint(30, 300) for _ in "mnk"])[:1]]:
        if options.wants("search quality", name := f"gemm {m}x{n}x{k}"):
            yield from _quality(name, _timed_space(harness.Case(acl.gemm, [Spec((m, k)), draw(k, n)])))


def _timed_space(case: harness.Case) -> dict[Candidate, float]:
    """Time every tile of two schedules, with the other knobs as in each one's default."""
    target = targets.load("host")
    [job], programs = case.jobs(target, 1), {}
    for schedule in harness.select("hybrid", target)[0] + harness.select("interleaved", target)[0]:
        default = min(schedule.shortlist(job, {}), key=lambda knobs: schedule.cost(job, knobs))
        fixed = {knob: value for knob, value in default.items() if knob not in ("rows", "columns")}
        for knobs in (knobs for knobs in schedule.space(job) if fixed.items() <= knobs.items()):
            candidate = Candidate(f"{schedule.name} {knobs}", 1, schedule, knobs, schedule.cost(job, knobs))
            programs[candidate] = case.build(target, schedule, knobs, 1)
    x = draw(*job.pattern.lhs.shape[1:])
    seconds = clock.race(*(partial(program, x) for program in programs.values()), rounds=20)
    return dict(zip(programs, seconds, strict=True))


def _quality(name: str, truth: dict[Candidate, float]) -> Iterator[Row]:
    """Replay searches with a quarter of the trials, over the known times."""
    pool, budget, guided, chance = list(truth), len(truth) // 4, [], []
    default = min(pool, key=lambda candidate: candidate.estimate)
    for seed in range(SEEDS):
        seconds = {default: truth[default]}
        while len(seconds) < budget and (candidate := ranking.pick(pool, seconds, seed=seed)):
            seconds[candidate] = truth[candidate]
        guided.append(min(seconds.values()))
        chance.append(min(truth[candidate] for candidate in random.Random(seed).sample(pool, budget)))
    case, found = f"{name}, {budget} of {len(pool)}", statistics.mean(guided)
    yield Row("search quality", case, "clock", "the best of all", found, min(truth.values()), "s", 1 / 1.03)
    yield Row("search quality", case, "clock", "random search", found, statistics.mean(chance), "s")
