"""ConfigMaps that are templates, and the Nodes' values."""

from cloudcore.templates.template import TEMPLATE_ANNOTATION
from lab.waiting import until_equal
from proto.items import make_item


def template_item(data, version="1", *, annotation="true", kind="v1/ConfigMap", **fields):
    metadata = {"namespace": "shop", "name": "prices", "uid": "u", "resourceVersion": version}
    annotations = {"annotations": {TEMPLATE_ANNOTATION: annotation} if annotation else {}}
    return make_item(
        kind, fields | {"metadata": metadata | annotations | fields.get("metadata", {}), "data": data}
    )


def set_labels(site, node, **labels):
    site.api.patch("Node", node, {"metadata": {"labels": labels}})


def wait_text(edge, name, text):
    until_equal(lambda: edge.api.get("ConfigMap", name)["data"]["text"], text, f"{name} on {edge.name}")
