"""The trainer's latest certificate, as metrics."""

import time
from typing import get_args

from streamer.records.decisions import QueryKind
from streamer.student.certificate import FORECAST_PROMISES
from streamer.student.router import Serving
from streamer.worker.monitor import metrics


def publish_student(serving: Serving, promise: float | None) -> None:
    certificate = serving.certificate
    savings = certificate.tally.savings()
    assessment = certificate.assessment
    now = time.time()
    for value, share in (
        ("estimate", savings.disagreement),
        ("high", savings.disagreement_bound),
        ("promise", promise),
    ):
        metrics.student_disagreement.labels(value).set(share or 0)
    for kind in get_args(QueryKind):
        metrics.student_certified.labels(kind).set(bool(serving.student) and kind in assessment.rules)
    for other in map(str, FORECAST_PROMISES):
        metrics.student_would_save.labels(other).set(assessment.forecast.get(other, 0))
    metrics.student_check_chance.set(certificate.check_chance)
    metrics.student_alarms.set(certificate.alarms)
    metrics.student_age.set(now - (certificate.trained_at or now))
    metrics.student_training.set(now - (certificate.training_since or now))
    metrics.certificate_age.set(now - certificate.written_at)
