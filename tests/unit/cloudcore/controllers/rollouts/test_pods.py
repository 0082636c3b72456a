import pytest

from cloudcore.controllers.rollouts.pod_templates import with_template
from cloudcore.controllers.rollouts.pods import read_pod
from proto.items import Key


def names(keys):
    return {key.name for key in keys}


def test_a_pod_sees_a_change_only_through_a_whole_volume_of_a_running_container():
    def mount(name, **fields):
        return {"name": name, "mountPath": f"/{name}", **fields}

    spec = {
        "imagePullSecrets": [{"name": "login"}],
        "initContainers": [
            {"name": "copy", "image": "a", "volumeMounts": [mount("copied")]},
            {"name": "sidecar", "image": "a", "restartPolicy": "Always", "volumeMounts": [mount("side")]},
        ],
        "containers": [
            {
                "name": "main",
                "image": "b",
                "envFrom": [{"secretRef": {"name": "env"}}],
                "volumeMounts": [mount("whole"), mount("file", subPath="x")],
            }
        ],
        "volumes": [
            {"name": name, "configMap": {"name": name}} for name in ("copied", "side", "whole", "file")
        ],
    }
    pod = read_pod(
        Key("v1/Pod", "shop", "till"), {"metadata": {"namespace": "shop", "uid": "u"}, "spec": spec}
    )
    assert names(pod.mounts) == {"side", "whole"}
    assert names(pod.reads_at_start) == {"copied", "env", "file"}
    assert names(pod.uses) == {"side", "whole", "copied", "env", "file", "login"}
    assert pod.trouble == "it has not started"


WAITING, RUNNING = {"waiting": {}}, {"running": {}}


@pytest.mark.parametrize(
    ("init", "main", "expected"),
    [
        (WAITING, WAITING, True),
        ({"terminated": {"exitCode": 1}}, WAITING, True),
        ({"terminated": {"exitCode": 0}}, WAITING, False),
        (WAITING, RUNNING, False),
    ],
)
def test_a_pod_is_about_to_read_its_environment_only_if_no_reader_has_started(init, main, expected):
    reader = {"image": "a", "envFrom": [{"configMapRef": {"name": "env"}}]}
    spec = {
        "initContainers": [reader | {"name": "init"}],
        "containers": [reader | {"name": "main"}, {"name": "other", "image": "a"}],
    }
    status = {
        "initContainerStatuses": [{"name": "init", "state": init}],
        "containerStatuses": [{"name": "main", "state": main}, {"name": "other", "state": RUNNING}],
    }
    obj = {"metadata": {"namespace": "shop", "uid": "u"}, "spec": spec, "status": status}
    assert read_pod(Key("v1/Pod", "shop", "till"), obj).is_about_to_read is expected


def test_a_pod_requires_what_is_not_optional():
    env = [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "login", "key": "user"}}}, {"name": "B"}]
    spec = {
        "containers": [
            {"name": "main", "image": "a", "env": env, "envFrom": [{"configMapRef": {"name": "env"}}]}
        ],
        "volumes": [
            {"name": "a", "secret": {"secretName": "tls", "items": [{"key": "crt", "path": "crt"}]}},
            {"name": "b", "projected": {"sources": [{"configMap": {"name": "prices"}}]}},
            {"name": "c", "configMap": {"name": "extra", "optional": True}},
        ],
    }
    pod = read_pod(
        Key("v1/Pod", "shop", "till"), {"metadata": {"namespace": "shop", "uid": "u"}, "spec": spec}
    )
    required = {(key.kind[3:], key.name, name) for key, name in pod.requires}
    assert required == {
        ("Secret", "login", "user"),
        ("Secret", "tls", "crt"),
        ("ConfigMap", "env", ""),
        ("ConfigMap", "prices", ""),
    }


OLD = {
    "metadata": {"labels": {"app": "till"}},
    "spec": {
        "containers": [
            {
                "name": "main",
                "image": "till:1",
                "args": ["-a"],
                "volumeMounts": [{"name": "old", "mountPath": "/old"}],
            },
            {"name": "dropped", "image": "helper:1"},
        ],
        "volumes": [{"name": "old", "emptyDir": {}}],
    },
}
NEW = {
    "metadata": {"labels": {"app": "till"}, "annotations": {"new": "yes"}},
    "spec": {
        "containers": [
            {"name": "main", "image": "till:2", "env": [{"name": "A", "value": "1"}]},
            {"name": "added", "image": "helper:2"},
        ],
        "volumes": [{"name": "new", "secret": {"secretName": "new"}}],
        "hostNetwork": True,
    },
}


def as_admitted(template):
    """With what admission, the DaemonSet controller and the scheduler add."""
    spec, token = template["spec"], {"name": "token", "mountPath": "/token"}
    main, other = spec["containers"]
    main = main | {"volumeMounts": [*main.get("volumeMounts", ()), token]}
    return {
        "metadata": template["metadata"] | {"name": "till-x", "labels": {"app": "till", "hash": "x"}},
        "spec": spec
        | {
            "containers": [main, other, {"name": "injected", "image": "proxy"}],
            "volumes": [*spec["volumes"], {"name": "token", "projected": {}}],
            "nodeName": "shop",
            "tolerations": [{"operator": "Exists"}],
        },
        "status": {"phase": "Pending"},
    }


@pytest.mark.parametrize(("made_from", "wanted"), [(NEW, OLD), (OLD, NEW), (NEW, NEW)])
def test_a_pod_with_another_template_keeps_what_was_added_to_it(made_from, wanted):
    assert with_template(as_admitted(made_from), made_from, wanted) == as_admitted(wanted)
