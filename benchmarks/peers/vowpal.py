"""Prints how many shortlists a second Vowpal Wabbit scores: 32 candidates, with e_a and e_s * e_a for each."""

import time

import numpy as np
from vowpalwabbit import Workspace

rng, model = np.random.default_rng(0), Workspace("--cb_explore_adf --quiet")
shortlists = [
    ["|a " + " ".join(f"{n}:{value:.4f}" for n, value in enumerate(row)) for row in rng.normal(size=(32, 768)) / 20]
    for _ in range(50)
]
started = time.perf_counter()
for shortlist in shortlists * 10:
    model.predict(shortlist)
print(500 / (time.perf_counter() - started))
