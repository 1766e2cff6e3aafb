"""Hypothesis, seeded and quick. $FUZZ multiplies the examples, and is also the seed."""

import os

from hypothesis import HealthCheck, Phase, given, seed, settings

_SCALE = int(os.environ.get("FUZZ", 1))


def fuzz(examples):
    chosen = settings(
        max_examples=examples * _SCALE,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    return lambda test: seed(_SCALE)(chosen(test))


def collect(strategy, count):
    found = []
    fuzz(count)(given(strategy)(lambda example: found.append(example)))()
    return found
