"""Plays the ad platform and its experts against a running worker."""

import time
import urllib.request
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from streamer.cli.demo.board import Board
from streamer.kafka.reader import Reader
from streamer.kafka.sender import Sender
from streamer.kafka.topics import Topics
from streamer.records.decisions import Decision
from streamer.records.events import Event, ExpertLabel
from streamer.records.parsing import encode
from streamer.settings import Settings

_EXPERT_DELAY_SECONDS = 4
_UNANSWERED = 4  # events are sent as labels come back, so any machine ends on time
_FASTEST_SECONDS = 0.3  # between events, so that a fast machine can still be watched


class Traffic:
    def __init__(self, settings: Settings, source: str, check_children: Callable[[], None]) -> None:
        self._settings = settings
        self._check_children = check_children
        self._board = Board(settings.llm.model_name, source)
        self._next_scrape = 0.0

    def run(self, seeds: list[ExpertLabel], stream: list[ExpertLabel], seconds: float) -> None:
        with self._board.showing(seeds + stream):
            topics = Topics(self._settings)
            topics.ensure(*topics.all)
            self._events, self._labels = (Sender(topics.kafka, one.name) for one in (topics.events, topics.labels))
            for seed in seeds:
                self._labels.send(seed.event_id, encode(seed, {"labeled_at"}))
            self._labels.flush()
            self._board.say(f"Seeding the pool with {len(seeds):,} pairs. The first run downloads the models.")
            while self._board.pool < len(seeds):
                self._watch(0.2)
            wanted = min(len({seed.pair.hash for seed in seeds if seed.pair}), self._settings.rehearsal_calls)
            self._board.say(f"Rehearsing {wanted} of them, which trains the bandit and the calibrator.")
            while self._board.rehearsed < wanted and (self._board.rehearsals_due or not self._board.rehearsed):
                self._watch(0.2)
            with topics.reading(topics.decisions, "demo") as reader:
                self._board.say(f"Streaming events. Each one's expert label follows {_EXPERT_DELAY_SECONDS} s later.")
                self._stream(reader, deque(stream), time.monotonic() + seconds)
            self._board.say(f"{self._board.what_learning_changed()} The README shows how to go on with your own pairs.")

    def _stream(self, reader: Reader, unsent: deque[ExpertLabel], last_send: float) -> None:
        board, truths = self._board, {pair.event_id: pair for pair in unsent}
        due: deque[tuple[float, Decision]] = deque()
        sent, next_send, seeded = 0, 0.0, board.pool
        while True:
            now = time.monotonic()
            unanswered = sent - board.labelled - board.dead_letters
            if unsent and next_send <= now < last_send and unanswered < _UNANSWERED:
                pair = unsent.popleft()
                self._events.send(pair.event_id, encode(Event.model_validate(pair.model_dump())))
                sent, next_send = sent + 1, now + _FASTEST_SECONDS
            elif not (unsent and now < last_send) and not unanswered and board.pool >= seeded + board.labelled:
                return
            for record in reader.read(100, 0.05):
                decision = Decision.model_validate_json(record.value or b"")
                board.add_decision(decision)
                due.append((now + _EXPERT_DELAY_SECONDS, decision))
            while due and due[0][0] <= now:
                _, decision = due.popleft()
                label = ExpertLabel(event_id=decision.event_id, label=truths[decision.event_id].label, source="demo")
                self._labels.send(label.event_id, encode(label))
                board.add_expert_label(decision, label)
            self._watch(0)

    def _watch(self, pause: float) -> None:
        time.sleep(pause)
        self._check_children()
        if time.monotonic() < self._next_scrape:
            return
        self._next_scrape = time.monotonic() + 1
        address = self._settings.metrics
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"http://{address.host}:{address.port}/metrics", timeout=5) as page:
            families = text_string_to_metric_families(page.read().decode())
            self._board.update([sample for family in families for sample in family.samples])
