"""What moving to a revision means for a node: the objects that change, and the images that it needs. No I/O."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from cloudcore.controllers.pods.references import CONFIG_MAP, SECRET
from cloudcore.controllers.rollouts.health import Change
from cloudcore.controllers.rollouts.pods import Pod, containers_of, pull_secrets_of
from cloudcore.controllers.rollouts.snapshots import (
    Snapshot,
    daemon_sets,
    differences,
    digest_of,
    template_of,
)
from cloudcore.controllers.rollouts.state import Pull, RolloutState
from cloudcore.desired.staged import Version
from cloudcore.templates.template import is_template
from proto.items import Key


class _Flags(msgspec.Struct):
    immutable: object = False


class Changes:
    """Valid while the revisions and the cluster's templates stay as they are."""

    def __init__(
        self,
        state: RolloutState,
        snapshots: Mapping[int, Snapshot],
        live_templates: Mapping[Key, str],
        *,
        restarts_pods: bool,
    ) -> None:
        """`live_templates` has the digest of each DaemonSet that the rollout stages."""
        self._state = state
        self._snapshots = snapshots
        self._live_templates = live_templates
        self._restarts_pods = restarts_pods
        self._changes: dict[tuple[int, tuple[int, ...]], Change] = {}
        self._images: dict[tuple[int, str], tuple[list[str], tuple[str, ...]]] = {}

    def between(self, earlier: Iterable[int], revision: int) -> Change:
        at = revision, tuple(earlier)
        if at not in self._changes:
            self._changes[at] = self._compare(*at)
        return self._changes[at]

    def pull_for(self, change: Change, revision: int, pods: Sequence[Pod]) -> Pull | None:
        """The images that the node's next pods have and its present ones lack."""
        images, secrets = set[str](), set[str]()
        for pod in pods:
            if pod.daemon_set in change.daemon_sets and pod.daemon_set in change.pod_hashes:
                wanted, named = self._template_images(revision, pod)
                # A pod that was made early names the new images without running them.
                is_early = not self._runs_own_template(pod, revision)
                images.update(image for image in wanted if is_early or image not in pod.images)
                secrets.update(named or pod.pull_secrets)  # the ServiceAccount's, if the template names none
        return Pull(tuple(sorted(images)), tuple(sorted(secrets)), self._state.pull_round) if images else None

    def _runs_own_template(self, pod: Pod, revision: int) -> bool:
        made_for = self._state.revision_of_pod(pod.daemon_set, pod.pod_hash)
        return made_for is None or (made_for.number <= self._state.stable and made_for.number != revision)

    def _template_images(self, revision: int, pod: Pod) -> tuple[list[str], tuple[str, ...]]:
        if (revision, pod.daemon_set) not in self._images:
            snapshot = self._snapshots[revision]
            key = next(key for key in daemon_sets(snapshot) if key.name == pod.daemon_set)
            spec = template_of(snapshot[key])["spec"]
            images = [one["image"] for one in containers_of(spec) if one.get("imagePullPolicy") != "Never"]
            self._images[revision, pod.daemon_set] = images, pull_secrets_of(spec)
        return self._images[revision, pod.daemon_set]

    def _compare(self, revision: int, earlier: tuple[int, ...]) -> Change:
        snapshot = self._snapshots[revision]
        # Every object may differ from a revision that is no longer kept.
        before = [self._snapshots.get(number, {}) for number in earlier]
        keys = set[Key]().union(*(differences(one, snapshot) for one in before))
        return Change(
            keys,
            {key.name for key in daemon_sets(keys)},
            self._state.get(revision).pod_hashes,
            {key.name for key in self._live_templates},
            {key.name for key, digest in self._live_templates.items() if digest != digest_of(snapshot, key)},
            {
                key.name
                for key, digest in self._live_templates.items()
                if all(digest != digest_of(one, key) for one in self._snapshots.values())
            },
            {key for key in keys for one in before if key in one and _is_immutable(one[key])},
            {
                key: _data_keys(snapshot[key])
                for key in keys
                if key in snapshot and key.kind in (CONFIG_MAP, SECRET)
            },
            self._restarts_pods,
        )


def _data_keys(version: Version) -> set[str]:
    obj = msgspec.json.decode(version.item.body)
    return {"", *(obj.get("data") or ()), *(obj.get("binaryData") or ())}


def _is_immutable(version: Version) -> bool:
    """A node's copy of a template never is."""
    is_set = msgspec.json.decode(version.item.body, type=_Flags).immutable is True
    return is_set and not is_template(version.item)
