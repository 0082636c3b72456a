"""Viewers of the dashboard, and text that must not become markup."""

HOSTILE = "<img src=x onerror=\"document.title='owned'\"><b>bold</b>"


def account(site, name, *rules):
    """The token of a ServiceAccount with these rights, and a function that sets others."""
    site.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
    user = f"system:serviceaccount:{site.namespace}:{name}"
    site.cluster.grant(user, rules)
    token = site.cluster.kubectl("create", "token", name, "-n", site.namespace).strip()
    return token, lambda *others: site.cluster.grant(user, others)


def sign_in(tab, token):
    tab.get_by_label("Kubernetes token").fill(token)
    tab.keyboard.press("Enter")
