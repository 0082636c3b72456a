"""Who a kubeconfig logs in as, on a real API server. Where it can, a test asks kubectl what is right."""

import base64
import json
import os
import sys
import time

import pytest
import yaml

from cloudcore.kube import kubeconfig as kubeconfig_module
from cloudcore.kube.api import connect
from cloudcore.kube.errors import ApiError
from cloudcore.web.remote import find_cloud
from kubetether.errors import UserError
from lab.ports import reserved_port
from lab.process import run
from lab.servers.certificates import LabAuthority
from lab.servers.cluster import kubectl
from lab.servers.proxy import HttpProxy
from lab.site import CLOUDCORE
from lab.waiting import until
from support.kubeconfigs import EXEC_VERSION, exec_credential, write_plugin

SELF_REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


async def check(kubeconfig):
    async with connect(kubeconfig) as api:
        await api.check()
        return api


async def whoami(api):
    return (await api.create(SELF_REVIEWS, {}))["status"]["userInfo"]


async def same_user_as_kubectl(kubeconfig):
    expected = json.loads(kubectl(kubeconfig, "auth", "whoami", "-ojson").stdout)["status"]["userInfo"]
    async with connect(kubeconfig) as api:
        assert await whoami(api) == expected
    return expected


def key_pair_of(cluster, user):
    """As an exec plugin returns it."""
    fields = yaml.safe_load(cluster.kubeconfig_for(user).read_text())["users"][0]["user"]
    return {
        "clientCertificateData": base64.b64decode(fields["client-certificate-data"]).decode(),
        "clientKeyData": base64.b64decode(fields["client-key-data"]).decode(),
    }


async def test_every_impersonation_field_is_sent(altered):
    extra = {"example.com/scope": ["a", "b"], "reason": ["a test"]}
    fields = {"as": "zoë", "as-uid": "17", "as-groups": ["one", "two"], "as-user-extra": extra}
    user = await same_user_as_kubectl(altered(also=fields))
    assert (user["username"], user["uid"], user["groups"][:2], user["extra"]) == (
        "zoë",
        "17",
        ["one", "two"],
        extra,
    )


def test_a_command_is_refused_as_kubectl_is_when_it_impersonates_a_user_without_rights(altered, installation):
    kubeconfig = altered(also={"as": "powerless"})
    assert 'User "powerless" cannot' in kubectl(kubeconfig, "get", "secrets", check=False).stderr
    done = run([*CLOUDCORE, "token", "--kubeconfig", kubeconfig], check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert 'User "powerless" cannot' in done.stderr


async def test_a_user_who_may_not_impersonate_is_told_so(altered, token):
    with pytest.raises(UserError, match="cannot impersonate"):
        await check(altered({"token": token, "as": "admin"}))


async def test_an_impersonated_user_cannot_act_as_a_node_with_the_rights_of_the_login(altered):
    async with connect(altered(also={"as": "powerless"})) as api:
        with pytest.raises(ApiError, match="powerless") as refusal:
            await whoami(api.as_node("till"))
    assert refusal.value.status == 403


async def test_an_impersonated_user_acts_as_the_nodes_that_it_may_impersonate(altered, cluster):
    rule = {"apiGroups": [""], "resources": ["users", "groups"], "verbs": ["impersonate"]}
    cluster.grant("deputy", [rule | {"resourceNames": ["system:node:till", "system:nodes"]}])
    may = ("auth", "can-i", "impersonate", "groups/system:nodes", "--as=deputy")
    until(lambda: kubectl(cluster.kubeconfig, *may, check=False).returncode == 0, "the grant")
    async with connect(altered(also={"as": "deputy", "as-uid": "17", "as-groups": ["staff"]})) as api:
        assert await whoami(api.as_node("till")) == {
            "username": "system:node:till",
            "groups": ["system:nodes", "system:authenticated"],
        }
        with pytest.raises(ApiError, match="system:node:other"):
            await whoami(api.as_node("other"))


async def test_the_login_behind_an_impersonation_is_not_shown_to_cloudcore(altered):
    with pytest.raises(UserError, match="`as`"):
        await find_cloud(altered(also={"as": "powerless"}), "kubetether", None)


async def test_a_token_file_wins_over_an_inline_token(altered, token, tmp_path):
    (tmp_path / "token").write_text(token)
    user = await same_user_as_kubectl(altered({"token": "stale", "tokenFile": "token"}))
    assert user["username"].endswith(":robot")


async def test_a_token_file_is_reread_when_its_token_is_rejected(altered, token, tmp_path):
    (tmp_path / "token").write_text("expired")
    async with connect(altered({"tokenFile": "token"})) as api:
        (tmp_path / "token").write_text(token)
        await api.check()


async def test_a_token_wins_over_an_exec_plugin(altered, cluster, token, tmp_path):
    plugin = write_plugin(tmp_path, **key_pair_of(cluster, "from-plugin"))
    user = await same_user_as_kubectl(altered({"token": token, "exec": plugin}))
    assert user["username"].endswith(":robot")


async def test_a_certificate_wins_over_an_exec_plugin(altered, cluster, tmp_path):
    plugin = write_plugin(tmp_path, **key_pair_of(cluster, "from-plugin"))
    assert (await same_user_as_kubectl(altered(also={"exec": plugin})))["username"] == "admin"


async def test_an_exec_plugin_may_return_a_certificate_beside_a_token(altered, cluster, token, tmp_path):
    plugin = write_plugin(tmp_path, token=token, **key_pair_of(cluster, "from-plugin"))
    assert (await same_user_as_kubectl(altered({"exec": plugin})))["username"] == "from-plugin"


async def test_a_new_certificate_from_an_exec_plugin_replaces_the_expired_one(
    altered, cluster, tmp_path, monkeypatch
):
    soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 50))
    plugin = write_plugin(tmp_path, expirationTimestamp=soon, **key_pair_of(cluster, "first"))
    async with connect(altered({"exec": plugin})) as api:
        write_plugin(tmp_path, **key_pair_of(cluster, "second"))
        assert (await whoami(api))["username"] == "first"
        monotonic = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 50)
        assert (await whoami(api))["username"] == "second"


@pytest.mark.parametrize("provide", [False, True])
async def test_an_exec_plugin_is_told_what_kubectl_tells_it(altered, token, tmp_path, provide):
    plugin = write_plugin(tmp_path, 'printf %s "$KUBERNETES_EXEC_INFO" > "$INFO"', token=token)
    plugin |= {"provideClusterInfo": provide, "env": [{"name": "INFO", "value": str(tmp_path / "info")}]}
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "shop"}}
    kubeconfig = altered({"exec": plugin}, extensions=[extension], **{"tls-server-name": "localhost"})
    kubectl(kubeconfig, "get", "--raw=/api")
    expected = json.loads((tmp_path / "info").read_text())
    (tmp_path / "info").unlink()
    await check(kubeconfig)
    assert json.loads((tmp_path / "info").read_text()) == expected


async def test_an_exec_plugin_runs_again_when_its_token_is_rejected_or_expires(altered, token, tmp_path):
    reply = tmp_path / "reply"
    script = f"import os; print(open({str(reply)!r}).read()); os.remove({str(reply)!r})"
    reply.write_text(exec_credential(token="revoked"))
    plugin = {"apiVersion": EXEC_VERSION, "command": sys.executable, "args": ["-c", script]}
    async with connect(altered({"exec": plugin})) as api:
        reply.write_text(exec_credential(token=token, expirationTimestamp="2020-01-01T00:00:00Z"))
        await api.check()
        reply.write_text(exec_credential(token=token))
        for _ in range(20_000):
            await api.check()
            if not reply.exists():
                break
        assert not reply.exists()


@pytest.mark.parametrize("from_plugin", [False, True])
async def test_no_key_is_ever_written_to_a_temporary_file(
    altered, cluster, tmp_path, monkeypatch, from_plugin
):
    plugin = write_plugin(tmp_path, **key_pair_of(cluster, "from-plugin"))
    kubeconfig = altered({"exec": plugin} if from_plugin else None)
    assert from_plugin or "client-key-data" in kubeconfig.read_text()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))  # so that any attempt fails
    await check(kubeconfig)


@pytest.mark.parametrize("setting", ["HTTPS_PROXY", "proxy-url"])
async def test_calls_and_lists_go_through_the_proxy(altered, cluster, monkeypatch, setting):
    fields = {"server": f"https://api.test:{cluster.port}", "tls-server-name": "localhost"}
    monkeypatch.setenv("NO_PROXY", "other.test")
    with HttpProxy(login=("ann", "p@ss")) as proxy:
        if setting == "proxy-url":
            fields["proxy-url"] = proxy.url
        else:
            monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        async with connect(altered(**fields)) as api:
            await api.check()
            assert [part async for part in api.list_page("/api/v1/namespaces", {"limit": 1})]
        assert proxy.requests == [f"CONNECT api.test:{cluster.port}"] * 2


async def test_a_proxy_that_refuses_is_named_without_its_password(altered):
    with HttpProxy(login=("ann", "sesame")) as proxy, pytest.raises(ApiError, match=r"proxy.*407") as error:
        await check(altered(**{"proxy-url": proxy.url.replace("sesame", "hunter2")}))
    assert "hunter2" not in str(error.value)


async def test_the_certificate_is_checked_against_tls_server_name(altered):
    await check(altered(**{"tls-server-name": "localhost"}))
    with pytest.raises(UserError, match="is not trusted"):
        await check(altered(**{"tls-server-name": "other.test"}))


async def test_the_first_of_several_files_wins(cluster, tmp_path, monkeypatch):
    context = {"name": "mine", "context": {"cluster": "lab", "user": "admin", "namespace": "shop"}}
    (tmp_path / "first").write_text(yaml.safe_dump({"current-context": "mine", "contexts": [context]}))
    (tmp_path / "empty").touch()
    paths = [tmp_path / "missing", tmp_path / "empty", tmp_path / "first", cluster.kubeconfig]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    assert (await check(None)).namespace == "shop"


@pytest.mark.parametrize("user", [{"token": "wrong"}, {}])
async def test_rejected_credentials_are_the_users_to_correct(altered, user):
    with pytest.raises(UserError, match="rejects the credentials"):
        await check(altered(user))


async def test_an_untrusted_server_is_the_users_to_correct(altered):
    other_ca = base64.b64encode(LabAuthority().certificate).decode()
    with pytest.raises(UserError, match="is not trusted"):
        await check(altered(**{"certificate-authority-data": other_ca}))


async def test_an_unreachable_server_is_a_transient_error(altered):
    with reserved_port() as port, pytest.raises(ApiError, match=f"{port}: connection refused") as error:
        await check(altered(server=f"https://127.0.0.1:{port}"))
    assert error.value.status == 0


async def test_in_a_pod_the_service_account_is_used_and_reread(cluster, token, tmp_path, monkeypatch):
    monkeypatch.setattr(kubeconfig_module, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(kubeconfig_module, "SERVICE_CERT_FILENAME", str(cluster.folder / "ca.crt"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    (tmp_path / "namespace").write_text("shop")
    (tmp_path / "token").write_text("expired")
    async with connect(None) as api:
        (tmp_path / "token").write_text(f"{token}\n")
        await api.check()
        assert api.namespace == "shop"
