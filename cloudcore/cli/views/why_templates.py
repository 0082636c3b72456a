"""For `cloudcore why`: what a node gets of a ConfigMap that is a template."""

from cloudcore.cli.views.explanation import Explanation
from cloudcore.controllers.templates.mistakes import template_mistake
from cloudcore.desired.nodes import Node
from cloudcore.templates.template import Template, is_template
from proto.items import Item


def explain_template(explanation: Explanation, node: Node, item: Item) -> str | None:
    """Returns the resourceVersion that the node should have. None if the item cannot be filled in for it."""
    if not is_template(item):
        if mistake := template_mistake(item):
            explanation.warnings.append(mistake)
        return item.object_version.version
    template = Template(item)
    if problem := template.problem(node.values):
        explanation.frozen.append(f"it cannot be filled in for {node.name}: {problem.message}")
        return None
    return template.version_for(node.values)
