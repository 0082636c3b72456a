"""What the tests of EdgeApp share. Their app is named kiosk."""

from lab.manifests import condition
from lab.waiting import until_equal

CHILDREN = ("Deployment", "Service", "Ingress")


def edit(site, **spec):
    site.api.patch("EdgeApp", "kiosk", {"spec": spec})


def wait_reasons(site, **expected):
    """None stands for a condition that is not there."""

    def reasons():
        app = site.api.get("EdgeApp", "kiosk")
        current = app["status"]["observedGeneration"] == app["metadata"]["generation"]
        return current and {kind: condition(app, kind).get("reason") for kind in expected}

    until_equal(reasons, expected, "the conditions", 30)
    return site.api.get("EdgeApp", "kiosk")


def spec_of(site, kind):
    return site.api.get(kind, "kiosk")["spec"]


def container_of(site):
    (container,) = spec_of(site, "Deployment")["template"]["spec"]["containers"]
    return container


def roll_out(site, **changes):
    deployment = site.api.get("Deployment", "kiosk")
    counts = ("replicas", "updatedReplicas", "readyReplicas", "availableReplicas")
    status = dict.fromkeys(counts, deployment["spec"]["replicas"])
    status["observedGeneration"] = deployment["metadata"]["generation"]
    site.api.patch("Deployment", "kiosk", {"status": status | changes}, subresource="status")
