import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cloudcore.controllers.templates.mistakes import template_mistake
from cloudcore.templates.template import (
    INVALID,
    TEMPLATE_ANNOTATION,
    TOO_LARGE,
    VALUE_MISSING,
    Template,
    is_template,
)
from cloudcore.templates.values import DEVICE_ANNOTATIONS, NodeValues
from proto.items import canonical_json
from proto.limits import MAX_OBJECT_BYTES
from support.templates import template_item

NODE = NodeValues(
    "till-1", {"currency": "EUR", "example.com/till": "7", "empty": ""}, {"street-name": "High St"}
)


def filled(item, node=NODE):
    template = Template(item)
    assert template.problem(node) is None
    body = template.fill(node)
    obj = json.loads(body)
    assert canonical_json(obj) == body
    return obj


def problem(text, node=NODE, **options):
    return Template(template_item({"app.conf": text}, **options)).problem(node)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{{ node.name }}", "till-1"),
        ("3 {{node.labels.currency}}, 4 {{\r\n\tnode.labels.currency }}", "3 EUR, 4 EUR"),
        ("""{{ node.labels["example.com/till"] }}{{ node.labels[ 'example.com/till' ] }}""", "77"),
        ('{{ node.annotations.street-name }}/{{ node.annotations["street-name"] }}', "High St/High St"),
        ("<{{ node.labels.empty }}>", "<>"),
        ('{"a":{"b":1}} 100% %s %(0)s { {', '{"a":{"b":1}} 100% %s %(0)s { {'),
        ("${{{ node.name }}}", "${till-1}"),
        ('{{ "{{" }} node.name }}', "{{ node.name }}"),
        ("{{ '{{ .Name }}' }}", "{{ .Name }}"),
        ('{{`\n{{ range "x" }}\n{{ node.name }}`}}', '\n{{ range "x" }}\n{{ node.name }}'),
        ('a{{ "" }}b', "ab"),
    ],
)
def test_expressions(text, expected):
    assert filled(template_item({"text": text}))["data"] == {"text": expected}


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(st.text() | st.sampled_from(["{{ node.name }}", '"', "\\", "%(0)s", "\0", "\u2028"])).map(
        "".join
    )
)
def test_a_value_is_data(value):
    item = template_item({"a": "<{{ node.annotations.note }}>", "b": "{{ node.name }}"})
    assert filled(item, NODE._replace(annotations={"note": value}))["data"] == {
        "a": f"<{value}>",
        "b": "till-1",
    }


def test_only_the_values_of_data_are_filled_in():
    metadata = {"annotations": {TEMPLATE_ANNOTATION: "true", "note": "{{ node.name }} {{ x"}}
    obj = filled(template_item(None, binaryData={"b": "e3sgbm9kZS5uYW1lIH19"}, metadata=metadata))
    assert obj["binaryData"] == {"b": "e3sgbm9kZS5uYW1lIH19"}
    assert obj["metadata"]["annotations"] == metadata["annotations"]


def test_a_copy_is_not_immutable():
    assert "immutable" not in filled(template_item({"a": "{{ node.name }}"}, immutable=True))


def test_the_version_follows_only_the_values_in_use():
    item = template_item({"a": "{{ node.labels.currency }}"}, "42")
    same, other = NodeValues("till-2", {"currency": "EUR"}), NODE._replace(labels={"currency": "CHF"})
    versions = [filled(item, node)["metadata"]["resourceVersion"] for node in (NODE, same, other)]
    assert versions[0] == versions[1] != versions[2] and versions[0].startswith("42-")


@pytest.mark.parametrize(
    "text",
    [
        "{{ .Values.currency }}",
        "{{ node.label.currency }}",
        "{{ Node.name }}",
        "{{ node.name | upper }}",
        "{{ node.name }",
        "{{ node.labels }}",
        "{{ node.labels[“currency”] }}",
        "{{\u00a0node.name }}",
        "{{}}",
        "{{",
    ],
)
def test_an_invalid_expression_is_named_with_its_place(text):
    reason, message = problem(f"{{{{ node.name }}}}\r\n{text}")
    assert reason == INVALID and "the key app.conf, line 2: {{" in message and "for literal braces" in message


def test_a_key_with_dots_is_told_to_use_brackets():
    assert problem("{{ node.labels.example.com/till }}").message.endswith(
        'write node.labels["example.com/till"]'
    )


@pytest.mark.parametrize("name", sorted(DEVICE_ANNOTATIONS))
def test_what_a_device_writes_cannot_be_read(name):
    found = problem(f'{{{{ node.annotations["{name}"] }}}}', NODE._replace(annotations={name: "x"}))
    assert found.reason == INVALID and "the device itself sets" in found.message


def test_missing_values_are_named():
    assert problem("{{ node.labels.vat }}{{ node.annotations.currency }}{{ node.labels.vat }}") == (
        VALUE_MISSING,
        "the template needs the label vat, the annotation currency, which the Node lacks",
    )
    assert "and 995 more" in problem("".join(f"{{{{ node.labels.l{n} }}}}" for n in range(1000))).message


def test_the_limit_is_on_the_filled_size():
    template = Template(template_item({"a": "%{{ node.annotations.a }}"}))
    room = MAX_OBJECT_BYTES - len(template.fill(NodeValues("n", {}, {"a": ""})))
    assert template.problem(NodeValues("n", {}, {"a": "x" * room})) is None
    assert template.problem(NodeValues("n", {}, {"a": "x" * (room - 1) + "\n"})).reason == TOO_LARGE


@pytest.mark.parametrize("value", ["True", "yes", "true "])
def test_the_annotation_takes_only_true_and_false(value):
    assert is_template(template_item({}, annotation=value))
    assert f'must be "true" or "false", not "{value}"' in problem("", annotation=value).message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"annotation": None}, ""),
        ({"annotation": "false"}, ""),
        ({"metadata": {"annotations": {"example.com/template": "true", "kubetether.io/owner": "x"}}}, ""),
        ({"annotation": None, "kind": "v1/Secret"}, ""),
        ({"kind": "v1/Secret"}, "applies only to a ConfigMap, not to this Secret"),
        ({"annotation": None, "metadata": {"labels": {TEMPLATE_ANNOTATION: "true"}}}, "not a label"),
        (
            {"metadata": {"annotations": {"kubetether.io/templates": "true"}}},
            "kubetether.io/templates is not",
        ),
        ({"metadata": {"annotations": {"kubeteher.io/Template": "true"}}}, "kubeteher.io/Template is not"),
    ],
)
def test_what_is_not_a_template(options, cause):
    item = template_item({"manifest": f'"{TEMPLATE_ANNOTATION}":"true"'}, **options)
    assert not is_template(item)
    assert cause in template_mistake(item) if cause else template_mistake(item) == ""
