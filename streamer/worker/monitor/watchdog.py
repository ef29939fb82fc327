"""Watches Kafka on behalf of the roles, and tells `streamer status` how this worker is."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import structlog

from streamer.kafka.errors import Reconnect, RegistryDown, RequestFailed
from streamer.kafka.key_value import KeyValueTopic
from streamer.kafka.sender import Reporter
from streamer.kafka.topics import Topics
from streamer.kafka.writer import Outgoing
from streamer.worker.monitor import metrics
from streamer.worker.role import Problem, Role

log = structlog.get_logger()

WORKER_PREFIX = "worker/"
REPORT_SECONDS = 10
_LONG_OUTAGE_SECONDS = 15  # a group's session: after that, clients have nothing left worth keeping


def running_workers(summary: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the reports in the summary that are recent. A worker that was killed could not withdraw its own."""
    reports = (facts for key, facts in summary.items() if key.startswith(WORKER_PREFIX))
    return [facts for facts in reports if time.time() - facts["written_at"] < 3 * REPORT_SECONDS]


class Watchdog:
    def __init__(self, topics: Topics, roles: Sequence[Role], worker_id: str, facts: dict[str, str]) -> None:
        """`facts` go into every report."""
        self._topics, self._roles, self._facts = topics, roles, facts
        self._key = WORKER_PREFIX + worker_id
        self._ids = self._topic_ids()
        self._down_since: float | None = None
        self._reporter: Reporter | None = None
        self._reported: dict[str, Any] | None = None
        self._report_due = 0.0
        self._signed_off = False
        metrics.kafka_reachable.set_function(lambda: self._down_since is None)
        metrics.registry_reachable.set_function(lambda: not self._registry_outage)

    @property
    def _registry_outage(self) -> str | None:
        return registry.outage if (registry := self._topics.codec.registry) else None

    def check(self) -> None:
        started = time.monotonic()
        try:
            ids = self._topic_ids()
        except RequestFailed as error:
            if self._down_since is None:
                self._down_since = started
                log.warning("Kafka does not answer; waiting for it", cause=str(error))
            return
        if self._down_since is not None:
            log.info("Kafka is back")
            if started - self._down_since > _LONG_OUTAGE_SECONDS:
                self._reconnect("Kafka was down")
            self._down_since = None
        with suppress(RequestFailed, Reconnect):  # the next check reports a broker that is down
            for role in self._roles:
                role.measure()
        if (registry := self._topics.codec.registry) and registry.outage:
            with suppress(RegistryDown):  # the record that met the outage may have gone to another worker
                registry.check()
        if recreated := [name for name in ids if ids[name] != self._ids[name]]:
            self._ids = ids
            self._reconnect(f"{' and '.join(recreated)} was recreated")
        self._report()

    def problems(self) -> list[Problem]:
        found = [problem for role in self._roles for problem in role.problems()]
        if outage := self._registry_outage:
            found = [Problem("registry_outage", outage), *(one for one in found if not one.restart_may_help)]
        if self._down_since is None:
            return found
        down = Problem("kafka_outage", "Kafka does not answer. Bring it back, and the worker resumes by itself")
        return [down, *(problem for problem in found if not problem.restart_may_help)]

    def sign_off(self) -> None:
        self._signed_off = True
        self._send(Outgoing(self._topics.summary.name, self._key.encode(), None))

    def _topic_ids(self) -> dict[str, str]:
        topics = self._topics
        return topics.ids(topics.events, *topics.label_sources, topics.decisions, topics.dead_letters, topics.reviews)

    def _reconnect(self, cause: str) -> None:
        self._reporter = None
        for role in self._roles:
            role.reconnect(cause)

    def _report(self) -> None:
        notices = [notice for role in self._roles for notice in role.notices()]
        report: dict[str, Any] = {
            "problems": [problem._asdict() for problem in (*self.problems(), *notices)],
            **self._facts,
        }
        for role in self._roles:
            report |= role.report()
        if (report != self._reported or time.monotonic() > self._report_due) and not self._signed_off:
            self._reported, self._report_due = report, time.monotonic() + REPORT_SECONDS
            self._send(
                KeyValueTopic(self._topics, self._topics.summary).entry(self._key, **report, written_at=time.time())
            )

    def _send(self, record: Outgoing) -> None:
        try:
            self._reporter = self._reporter or Reporter(self._topics.kafka)
            self._reporter.send(record)
        except RequestFailed as error:
            self._reporter = self._reported = None
            log.warning("cannot report to `streamer status`", cause=str(error))
