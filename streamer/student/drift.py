"""Page's CUSUM over the checks. It tests the promised rate of disagreement against four times its odds."""

import math

CHECKS_PER_FALSE_ALARM = 2_000  # at least, on average, while the promise is kept (Lorden, 1971)
ALARM = math.log(CHECKS_PER_FALSE_ALARM)
SUSPICION = 3.0  # three disagreements in a few checks. Every event is then asked, which soon settles it
_ODDS_RATIO = 4


def cusum_step(statistic: float, differs: bool, promise: float) -> float:
    return max(0.0, statistic + differs * math.log(_ODDS_RATIO) - math.log1p(promise * (_ODDS_RATIO - 1)))
