"""For `cloudcore why`: what a node gets of a ConfigMap that is a template."""

from cloudcore.cli.views.explanation import Explanation
from cloudcore.controllers.templates.mistakes import template_mistake
from cloudcore.desired.nodes import Node
from cloudcore.templates.template import Template, is_template
from proto.items import Item


def explain_template(explanation: Explanation, node: Node, item: Item, *, held: bool) -> str | None:
    """Returns the resourceVersion that the node should have. None if the item cannot be filled in for it.

    A node that a rollout has `held` has another version, so a fault in this one does not affect it yet.
    """
    if not is_template(item):
        if mistake := template_mistake(item):
            explanation.warnings.append(mistake)
        return item.object_version.version
    template = Template(item)
    if problem := template.problem(node.values):
        cause = f"cannot be filled in for {node.name}: {problem.message}"
        if not held:
            explanation.frozen.append(f"it {cause}")
            return None
        explanation.warnings.append(f"the cluster's version {cause}")
    return template.version_for(node.values)
