"""A user who edits objects under a rollout, and opens its waves by hand. Each call is retried until it succeeds.

A wave is closed while its selector matches no node. So the load knows how far each round may go without asking
cloudcore.
"""

import itertools
import random
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from lab import manifests
from lab.chaos.rollout_checker import NAMES, NAMESPACE, ROLLOUT, RolloutChecker
from lab.chaos.rounds import WAVES, Copy
from lab.client import Client, Json
from lab.waiting import LabError, until

_LABEL = "chaos-wave"
_SOAK_SECONDS = 1
_PATIENCE_SECONDS = 20  # for a round to reach a wave, before the next round supersedes it
_DWELL_SECONDS = (0.3, 2.5)
_TIMEOUT_SECONDS = 180


def _waves(last_open: int) -> list[Json]:
    values = (str(wave) if wave <= last_open else "closed" for wave in range(1, WAVES + 1))
    return [{"selector": {"matchLabels": {_LABEL: value}}} for value in values]


def _retry(call: Callable[[], object], what: str) -> None:
    until(lambda: call() or True, what, _TIMEOUT_SECONDS)


class RolloutLoad:
    def __init__(self, api: Client, checker: RolloutChecker, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._api = api.within(NAMESPACE)
        self._checker = checker
        self._rounds = checker.rounds
        self._rng = random.Random(f"rollout {seed}")
        self._request_numbers = itertools.count()

    def create_all(self) -> None:
        api, every = self._api, {"apiVersion": "v1", "kind": "ConfigMap", "selector": {}}
        api.apply(manifests.namespace(NAMESPACE))
        for node, wave in self._checker.waves.items():
            api.patch("Node", node, {"metadata": {"labels": {_LABEL: str(wave)}}})
        self._write_round()
        api.create(manifests.sync_policy(ROLLOUT))
        api.create(manifests.edge_rollout(ROLLOUT, every, waves=_waves(1), soakSeconds=_SOAK_SECONDS))
        until(lambda: api.get("EdgeRollout", ROLLOUT)["status"]["revision"], "the first revision")

    def run(self, stop: threading.Event) -> None:
        rng = self._rng

        def reaches(wave: int) -> bool:
            with suppress(LabError):
                until(lambda: stop.is_set() or self._checker.has_latest(wave), "a wave", _PATIENCE_SECONDS)
                return not stop.wait(rng.uniform(*_DWELL_SECONDS))
            return False

        while not stop.is_set():
            self.edit()
            last_wave, roll = rng.choice((1, 2, WAVES, WAVES)), rng.random()
            # Until a canary has the round, an open wave could rightly get the one before.
            if not reaches(1):
                continue
            self.release(last_wave)
            if reaches(rng.choice((last_wave, last_wave, 1))) and roll < 0.35:
                self._rounds.undo()
                self._request("undo")
                if not stop.wait(rng.uniform(*_DWELL_SECONDS)) and roll < 0.2:
                    self._request("resume")
                    reaches(last_wave)

    def finish(self) -> None:
        """Lets the latest round reach every node, from wherever the faults have left it."""
        self._request("resume")
        until(lambda: self._checker.has_latest(1), "the last round to reach a canary", _TIMEOUT_SECONDS)
        self.release(WAVES)

    def edit(self) -> None:
        """Like one `kubectl apply`, it does not wait for cloudcore between the rollout and the objects."""
        self._open(1)
        self._write_round()
        self.counts["rounds of edits under the rollout"] += 1

    def release(self, wave: int) -> None:
        self._rounds.release(wave)
        self._open(wave)
        self.counts[f"rounds released to wave {wave}"] += 1

    def _open(self, wave: int) -> None:
        change = {"spec": {"waves": _waves(wave)}}
        _retry(partial(self._api.patch, "EdgeRollout", ROLLOUT, change), "the waves to be edited")

    def _write_round(self) -> None:
        number = len(self._rounds.objects)
        before = self._rounds.objects[-1] if number else {}
        absent = self._rng.choice(list(before or NAMES))
        objects = {
            name: Copy(before[name].created_in if name in before else number, number)
            for name in NAMES
            if name != absent
        }
        self._rounds.begin(objects)
        for name in NAMES:
            _retry(partial(self._write, name, objects.get(name)), f"{name} to be written")

    def _write(self, name: str, copy: Copy | None) -> None:
        if copy:
            self._api.apply(manifests.config_map(name, copy.as_data()))
        elif self._api.find("ConfigMap", name):
            self._api.delete("ConfigMap", name)

    def _request(self, verb: str) -> None:
        """Waits for the answer, so that it cannot apply to a later round."""
        text = f"{verb} {next(self._request_numbers)}"
        change = {"metadata": {"annotations": {"kubetether.io/request": text}}}

        def is_answered() -> bool:
            return bool(self._api.get("EdgeRollout", ROLLOUT)["status"]["request"]["text"] == text)

        _retry(partial(self._api.patch, "EdgeRollout", ROLLOUT, change), f"the request to {verb}")
        until(is_answered, f"the answer to the request to {verb}", _TIMEOUT_SECONDS)
        self.counts[f"requests to {verb}"] += 1
