"""Compares the cluster's objects with a rollout's revisions, and carries out the user's requests. On the leader."""

import time
from collections.abc import Collection, Set

from cloudcore.controllers.rollouts import transitions
from cloudcore.controllers.rollouts.capture import (
    CannotCapture,
    read_objects,
    read_pod_hashes,
    require_cached,
    set_template,
)
from cloudcore.controllers.rollouts.context import RolloutContext
from cloudcore.controllers.rollouts.edits import Edits, observed_in
from cloudcore.controllers.rollouts.history import History, new_revision
from cloudcore.controllers.rollouts.pod_deleter import delete_unscheduled
from cloudcore.controllers.rollouts.requests import FORMS, Request, Verb, parse_request
from cloudcore.controllers.rollouts.selection import Selection, select
from cloudcore.controllers.rollouts.snapshots import Snapshot, daemon_sets, differences, digest_of
from cloudcore.controllers.rollouts.spec import Manifest, parse_rules, title_of_object
from cloudcore.controllers.rollouts.staging import Rollout, Rules, by_exact_kind
from cloudcore.controllers.rollouts.state import RolloutState
from cloudcore.controllers.rollouts.status import Answer, Outcome
from cloudcore.controllers.rollouts.store import RolloutStore
from cloudcore.controllers.syncpolicy.rules import rule_entry
from proto.items import Key
from proto.json_struct import Json

_UNDONE = "it was undone"
_CORRECT_FIRST = "the rollout must be corrected first"


def _entries(rules: Rules) -> list[Json]:
    return [rule_entry(rule) for rule in dict.fromkeys(rule for some in rules.values() for rule in some)]


class Reviser:
    def __init__(self, context: RolloutContext, store: RolloutStore) -> None:
        self.edits = Edits(time.monotonic())
        self.live: Snapshot | None = None  # the objects as they were last read
        self._context = context
        self._store = store

    async def start(self, manifest: Manifest, rollout: Rollout, number: int, version: str) -> History:
        """What it finds is the stable revision. `version` is that of a Secret to replace."""
        api, rules = self._context.api, rollout.spec_rules
        for source in filter(None, map(self._context.sources.watched, rules)):
            await require_cached(api, source.resource, rollout)
        live = (await self._select(rollout, rules, None)).live
        revision = await new_revision(api, self._store, number, live)
        answer = Answer(manifest.request, True, f"revision {number} is what the cluster has")
        state = RolloutState(
            manifest.reference.uid, manifest.created_at, _entries(rules), [revision], number, number
        )
        state.answer = answer if manifest.request else state.answer
        history = History(api, self._store, state, {number: live}, version)
        await history.save(force=True)
        self._on_read(live)
        return history

    async def revise(
        self,
        manifest: Manifest,
        rollout: Rollout,
        history: History,
        offline: Set[str],
        members: Collection[str],
        *,
        is_valid: bool,
    ) -> None:
        """Unless the spec `is_valid`, no object is released and no revision starts: a typo must not send anything."""
        state, rules = history.state, rollout.spec_rules
        if not is_valid:
            rules = by_exact_kind(
                [*parse_rules(state.rules), *(rule for some in rules.values() for rule in some)]
            )
        is_requested = manifest.request not in ("", state.answer.text)
        try:
            live, adopted, released = await self._select(rollout, rules, history)
        except CannotCapture:
            if is_requested:  # it would otherwise be carried out much later, on another revision
                state.answer = Answer(manifest.request, False, _CORRECT_FIRST)
            raise
        await history.reselect(adopted, released)
        self._record_releases(manifest, rollout, released)
        state.rules = _entries(rules)
        if is_valid:
            known = transitions.known_revision(state, live, history.snapshots)
            if known != state.revision and not self.edits.is_settled(observed_in(live), time.monotonic()):
                return
            if known is None:
                await history.begin(live)
            elif known != state.revision:
                transitions.abandon(state, known)
        if is_requested:
            if not is_valid:
                accepted, message = False, _CORRECT_FIRST
            elif (request := parse_request(manifest.request)) is None:
                accepted, message = False, f"a request is {FORMS}"
            elif request.verb is Verb.UNDO:
                accepted, message = _undo(history, request, members)
            else:
                live, message = await self._resume(history, request.verb, live, offline)
                accepted = True
            state.answer = Answer(manifest.request, accepted, message)
        await history.save()
        if is_valid and state.current.outcome is Outcome.ROLLED_BACK:
            live = await self._restore_templates(manifest, history, live)
        self._on_read(live)
        if is_valid:
            await self._follow_templates(rollout, history, live)

    def _record_releases(self, manifest: Manifest, rollout: Rollout, released: Set[Key]) -> None:
        """Of the objects that the spec has ceased to select, while some node had another version."""
        staged, deselected = self._context.desired.staged, self._context.staging.deselected(rollout)
        held = [key for key in deselected if key in released and not staged[key].is_settled]
        if held:
            what = title_of_object(held[0]) + (f" and {len(held) - 1} more" if held[1:] else "")
            message = f"the rollout no longer selects {what}, so all nodes get what the cluster has"
            self._context.events.record(manifest.reference, "Released", message)

    async def _follow_templates(self, rollout: Rollout, history: History, live: Snapshot) -> None:
        """Catches up with what the DaemonSet controller makes of the cluster's templates."""
        api = self._context.api
        if pod_hashes := await read_pod_hashes(api, live, daemon_sets(live)):
            history.set_pod_hashes(live, pod_hashes)
            await history.save()
            await delete_unscheduled(api, rollout.name[0], pod_hashes)

    def _on_read(self, live: Snapshot) -> None:
        self.live = live
        self.edits.on_read(observed_in(live))

    async def _select(self, rollout: Rollout, rules: Rules, history: History | None) -> Selection:
        context, recent = self._context, history.recent() if history else []
        sources = filter(None, map(context.sources.watched, rules))
        resources = {source.kind: source.resource for source in sources}
        found = await read_objects(context.api, resources, rollout.keys.union(*recent), rules)
        return select(
            found,
            rules,
            former_rules=by_exact_kind(parse_rules(history.state.rules)) if history else {},
            recent=recent,
            kept=history.snapshots.values() if history else (),
            taken=rollout.shared - rollout.keys,
            outside=rollout.outside,
        )

    async def _resume(
        self, history: History, verb: Verb, live: Snapshot, offline: Set[str]
    ) -> tuple[Snapshot, str]:
        state = history.state
        if state.current.outcome is not Outcome.ROLLED_BACK:
            failed = len(state.failures)
            transitions.retry_failed(state, offline if state.in_progress else frozenset())
            retried = (
                f", and {failed} failed node{' is' if failed == 1 else 's are'} tried again" if failed else ""
            )
            return (
                live,
                f"revision {state.revision} {'continues' if state.in_progress else 'is complete'}{retried}",
            )
        if verb is Verb.RESUME_CURRENT and not differences(live, history.snapshots[state.stable]):
            transitions.abandon(state, state.stable)
            return live, f"the cluster has the objects of revision {state.stable}, which is complete"
        if verb is Verb.RESUME_CURRENT and differences(live, history.snapshots[state.revision]):
            await history.begin(live)
            return live, f"revision {state.revision} has the objects as the cluster has them, and starts"
        live = await self._set_templates(live, history.snapshots[state.revision])
        if state.revision > state.stable:
            transitions.begin(state, state.current)
        else:
            await history.begin(live)
        return live, f"revision {state.revision} is tried again, from the first wave"

    async def _restore_templates(self, manifest: Manifest, history: History, live: Snapshot) -> Snapshot:
        state, stable = history.state, history.snapshots[history.state.stable]
        keys = _other_templates(live, stable)
        state.is_restoring |= bool(keys)
        await history.save()
        live = await self._set_templates(live, stable)
        for key in keys:
            message = f"{title_of_object(key)} has the template of revision {state.stable} again"
            self._context.events.record(manifest.reference, "TemplateRestored", message)
        state.restored = {key.name: live[key].digest + live[key].authors for key in daemon_sets(live)}
        state.is_restoring = False
        await history.save()
        return live

    async def _set_templates(self, live: Snapshot, wanted: Snapshot) -> Snapshot:
        api, keys = self._context.api, _other_templates(live, wanted)
        return {**live, **{key: await set_template(api, live[key], wanted[key]) for key in keys}}


def _other_templates(live: Snapshot, wanted: Snapshot) -> list[Key]:
    return [key for key in daemon_sets(live) if digest_of(wanted, key) not in ("", live[key].digest)]


def _undo(history: History, request: Request, members: Collection[str]) -> tuple[bool, str]:
    state, number = history.state, request.revision
    earlier = [
        one.number for one in state.revisions if one.outcome is Outcome.COMPLETE and one.number < state.stable
    ]
    if number in (None, state.stable) and state.in_progress:
        transitions.roll_back(state, _UNDONE)
        return True, f"revision {state.revision} is rolled back to revision {state.stable}"
    if number in (None, state.stable) and state.revision != state.stable:
        choice = f", or name one of the revisions {', '.join(map(str, earlier))}" if earlier else ""
        return (
            False,
            f"revision {state.revision} is rolled back already; correct the objects, or resume{choice}",
        )
    if (number := number or max(earlier, default=0)) not in earlier:
        choices = f"the choices are {', '.join(map(str, earlier))}" if earlier else "there is none"
        return (
            False,
            f"only a revision that was complete before revision {state.stable} can be restored, and {choices}",
        )
    transitions.undo_to(state, number, members, _UNDONE)
    return True, f"all nodes go back to revision {number}"
