"""What a replica knows, as metrics and as the record that `streamer status` reads."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from streamer.learning.replica import Replica
from streamer.llm.prompt import prompt_key_for
from streamer.records.judges import agreement
from streamer.records.pairs import LABELS
from streamer.worker.monitor import metrics


def summarise(replica: Replica) -> dict[str, Any]:
    """All from one model, so that the figures agree while the replica moves on."""
    model = replica.model
    comparison = model.comparison
    return {
        "generation": replica.generation,
        "reference": model.reference,
        "prompt_key": prompt_key_for(replica.settings),
        "version": model.version,
        "calibrated": model.is_calibrated,
        "pool": {label: model.pool_sizes[label] for label in LABELS},
        "records": {state: model.tallies[state] for state in metrics.RECORD_STATES},
        "quality": asdict(model.quality),
        "judges": agreement(model.tallies),
        "control": {
            "fallback": comparison.fallback,
            "labels": {"bandit": comparison.bandit.labels, "knn": comparison.knn.labels},
            "lead": {"estimate": comparison.lead, "low": comparison.low, "high": comparison.high},
        },
    }


def publish(replica: Replica) -> None:
    summary, quality = summarise(replica), replica.model.quality
    metrics.model_digest.set(replica.model.digest)
    metrics.theta_norm.set(float(np.linalg.norm(replica.model.fit.theta)))
    metrics.calibrated.set(summary["calibrated"])
    metrics.fallback.set(summary["control"]["fallback"])
    metrics.calibration_error.set(math.nan if quality.calibration_error is None else quality.calibration_error)
    metrics.locale_accuracy.clear()
    judges = {"judges": summary["judges"]["with_judges"], "model_and_judge": summary["judges"]["with_model"]}
    for gauge, values in (
        (metrics.pool_size, summary["pool"]),
        (metrics.records, summary["records"]),
        (metrics.accuracy, {"final": quality.final_accuracy, "llm": quality.llm_accuracy}),
        (metrics.accuracy_labels, {"audit": 0, "all": 0} | {quality.sample: quality.labels}),
        (metrics.agreement, judges | {"grades": quality.grade_accuracy}),
        (metrics.locale_accuracy, quality.by_locale),
        (metrics.control_labels, summary["control"]["labels"]),
        (metrics.bandit_lead, summary["control"]["lead"]),
    ):
        for label, value in values.items():
            gauge.labels(label).set(math.nan if value is None else value)
    metrics.model_version.set(summary["version"])
