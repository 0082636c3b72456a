"""Builds an app's desired Deployment, Service and Ingress. No I/O."""

import hashlib

import msgspec

from cloudcore.controllers.annotations import NO_PULL_SECRETS_ANNOTATION
from cloudcore.controllers.apps.spec import APP_LABEL, App
from cloudcore.kube.node_metadata import EDGE_TAINT
from cloudcore.kube.resources import DEPLOYMENTS, EDGE_APPS, Resource
from proto.json_struct import Json

SERVICES = Resource("v1", "Service", "services", True)
INGRESSES = Resource("networking.k8s.io/v1", "Ingress", "ingresses", True)

# Reveals that a field was removed from the spec, which a comparison of the remaining fields would miss.
_DIGEST_ANNOTATION = "kubetether.io/spec-digest"
_RESTART_ANNOTATION = "kubectl.kubernetes.io/restartedAt"
_PORT_NAME = "app"
_DEFAULT_DEADLINE_SECONDS = 600
_NO_DEADLINE = 2**31 - 1  # as Kubernetes reads a progressDeadlineSeconds
_TOLERATION = EDGE_TAINT | {"operator": "Exists"}


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def deployment(app: App, image: str, live: Json | None, *, has_deadline: bool = True) -> Json:
    spec, labels = app.spec, {APP_LABEL: app.name}
    container = _omit_empty(
        name=app.name,
        image=image,
        imagePullPolicy="IfNotPresent",  # with the default for :latest, a pod could not restart offline
        command=spec.start_cmd,
        args=spec.args,
        env=spec.environments,
        ports=[{"name": _PORT_NAME, "containerPort": spec.port, "protocol": "TCP"}],
    )
    pod = _omit_empty(
        containers=[container],
        nodeSelector=spec.node_labels,
        imagePullSecrets=[{"name": secret.name} for secret in spec.image_pull_secrets],
    )
    # The app's author may lack the rights of the namespace's default ServiceAccount.
    pod["automountServiceAccountToken"] = False
    # Undoing `kubectl rollout restart` would bring the old pods back.
    annotations = live["spec"]["template"]["metadata"].get("annotations", {}) if live else {}
    restart = {key: value for key, value in annotations.items() if key == _RESTART_ANNOTATION}
    body = _deployment_spec(spec.replicas, labels, restart, pod)
    # Release 0.1.0 wrote this template. Adding to it would restart the pods, so that waits for another change.
    if not (live and _was_applied(body, live)):
        # Kubernetes gives the default ServiceAccount's pull Secrets to a pod that names none.
        marks = {} if spec.image_pull_secrets else {NO_PULL_SECRETS_ANNOTATION: "true"}
        body = _deployment_spec(spec.replicas, labels, restart | marks, pod | {"tolerations": [_TOLERATION]})
    child = _child(app, DEPLOYMENTS, body)
    if not has_deadline or (live and live["spec"].get("progressDeadlineSeconds") == _NO_DEADLINE):
        seconds = _DEFAULT_DEADLINE_SECONDS if has_deadline else _NO_DEADLINE
        child["spec"] = body | {"progressDeadlineSeconds": seconds}
    return child


def _deployment_spec(replicas: int, labels: Json, annotations: Json, pod: Json) -> Json:
    template = {"metadata": _omit_empty(labels=labels, annotations=annotations), "spec": pod}
    return {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}


def _was_applied(body: Json, live: Json) -> bool:
    """Whether the live Deployment was last written from this spec, at whatever scale."""
    written = live["metadata"].get("annotations", {}).get(_DIGEST_ANNOTATION)
    return bool(written == digest(body | {"replicas": live["spec"]["replicas"]}))


def service(app: App) -> Json:
    spec = app.spec
    on_nodes = spec.mode == "nodeport"
    # A target port given by name is right for both old and new pods while a change of port rolls out.
    port = _omit_empty(
        name=_PORT_NAME,
        protocol="TCP",
        port=spec.service_port,
        targetPort=_PORT_NAME,
        nodePort=spec.expose.node_port if on_nodes else 0,
    )
    body = {"type": "NodePort" if on_nodes else "ClusterIP", "selector": {APP_LABEL: app.name}}
    return _child(app, SERVICES, body | {"ports": [port]})


def ingress(app: App) -> Json:
    expose = app.spec.expose
    backend = {"service": {"name": app.name, "port": {"number": app.spec.service_port}}}
    paths = [{"path": "/", "pathType": "Prefix", "backend": backend}]
    rule = {"host": expose.ingress_domain.lower(), "http": {"paths": paths}}
    return _child(app, INGRESSES, _omit_empty(ingressClassName=expose.ingress_class_name, rules=[rule]))


def _child(app: App, resource: Resource, spec: Json) -> Json:
    owner = {"apiVersion": EDGE_APPS.api_version, "kind": EDGE_APPS.kind, "name": app.name, "uid": app.uid}
    metadata = {
        "name": app.name,
        "namespace": app.namespace,
        "labels": {APP_LABEL: app.name},
        "annotations": {_DIGEST_ANNOTATION: digest(spec)},
        "ownerReferences": [owner | {"controller": True}],
    }
    return {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "spec": spec}


def _omit_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
