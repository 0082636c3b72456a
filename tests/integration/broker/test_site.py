"""`cloudcore broker-config`, and both programs on brokers that ask something of them."""

import os
import re
import shlex
import stat

import pytest

from lab.manifests import config_map, sync_policy
from lab.ports import LOOPBACK, is_listening, reserved_port
from lab.process import Process, run
from lab.programs import program
from lab.servers.broker import Broker, SecuredBroker
from lab.servers.certificates import LabAuthority
from lab.servers.proxy import HttpProxy
from lab.waiting import until

FILES = {"acl", "broker.crt", "broker.key", "ca.crt", "mosquitto.conf"}


def wait_not_ready(cloud, cause):
    cloud.wait_not_ready(cause)
    cloud.wait_for_log(f"WARNING.*{cause}")


def test_the_printed_command_runs_and_the_folder_holds_no_ca_key(installation, tmp_path):
    out = tmp_path / "a folder"
    with reserved_port() as port:
        flags = [f"--out={out}", "--host=Broker.test", f"--bind={LOOPBACK}", f"--port={port}"]
        installation.cloudcore("broker-config", *flags)
        *_, mosquitto, cloudcore = installation.cloudcore("broker-config", *flags).stdout.splitlines()
        assert cloudcore.split() == ["cloudcore", "run", "--broker", f"mqtts://broker.test:{port}"]
        with Process([program("mosquitto"), *shlex.split(mosquitto)[1:]], tmp_path / "log") as broker:
            broker.wait_for_log("running")
            assert is_listening(port)
    assert {file.name: stat.S_IMODE(file.stat().st_mode) for file in out.iterdir()} == dict.fromkeys(
        FILES, 0o600
    )
    assert [file.name for file in out.iterdir() if "PRIVATE KEY" in file.read_text()] == ["broker.key"]
    assert (out / "broker.key").read_text().count("BEGIN") == 1  # and Mosquitto found it to fit broker.crt


def test_a_repeat_keeps_the_owner_for_a_container(installation, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can give files away")
    out = tmp_path / "out"
    for owner in (["--owner=1883:1884"], []):
        installation.cloudcore(
            "broker-config", f"--out={out}", "--host=b.test", "--path-in-broker=/in", *owner
        )
        assert {(file.stat().st_uid, file.stat().st_gid) for file in out.iterdir()} == {(1883, 1884)}
        config = (out / "mosquitto.conf").read_text()
        assert "keyfile /in/broker.key" in config
        assert not re.search("^user ", config, re.MULTILINE)


def test_broker_config_names_each_mistake_and_writes_nothing(installation, tmp_path):
    for flag, said in {
        "--host=mqtts://b.test:8883": "without a scheme",
        "--bind=::1%x\nallow_anonymous true": "--bind",
        "--path-in-broker=relative": "absolute",
        "--owner=no-such-user": "unknown here",
        "--out=/dev/null/out": "cannot write",
    }.items():
        flags = [f"--out={tmp_path}/out", "--host=b.test", flag]
        result = installation.cloudcore("broker-config", *flags, check=False)
        assert result.returncode != 0
        assert said in result.stderr
        assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_a_prefix_and_a_proxy_work_and_a_wrong_prefix_is_named(make_site, installation, tmp_path):
    prefix = "--topic-prefix=acme/shops"
    broker = SecuredBroker(tmp_path / "broker", installation.cloudcore, prefix)
    with make_site(broker=broker, cloudcore_flags=[prefix]) as site, HttpProxy(("ann", "sesame")) as proxy:
        edge = site.add_edge("till", flags=[f"--proxy={proxy.url}", "--log-level=debug"])
        assert proxy.requests == [f"CONNECT {LOOPBACK}:{broker.port}"]
        assert "sesame" not in edge.log()
        for process in (edge, site.cloud):
            process.kill()
            process.command.append("--topic-prefix=other")
            process.start(wait=False)
        wait_not_ready(site.cloud, "ACL denies publishing to other/down/")
        edge.wait_for_log(r"WARNING.*ACL denies publishing to other/up/\d+/till")


def test_a_password_works_and_a_wrong_one_is_named(make_site, tmp_path):
    tool = program("mosquitto").parent.parent / "bin/mosquitto_passwd"
    run([tool, "-c", "-b", tmp_path / "passwords", "ann", "sesame"])
    (tmp_path / "password").write_text("sesame\n")
    login = ["--broker-username=ann", f"--broker-password-file={tmp_path}/password"]
    broker = Broker(
        tmp_path, lambda port: f"listener {port} {LOOPBACK}\npassword_file {tmp_path}/passwords\n"
    )
    with make_site(broker=broker, cloudcore_flags=login) as site:
        edge = site.add_edge("till", flags=login[:1], start=False)
        edge.environment["EDGECORE_BROKER_PASSWORD"] = "hunter2"
        edge.start()
        edge.wait_for_log("WARNING.*refused the user name or password")
        edge.environment["EDGECORE_BROKER_PASSWORD"] = "sesame"
        edge.restart()
        site.api.create(sync_policy("all"))
        site.api.create(config_map("prices", {}))
        until(lambda: edge.api.get("ConfigMap", "prices"), "the ConfigMap")
        (tmp_path / "password").write_text("hunter2")
        site.cloud.restart(wait=False)
        wait_not_ready(site.cloud, "refused the user name or password")
        assert not re.search("sesame|hunter2", "".join(site.logs().values()))


def test_a_refused_certificate_is_named_by_both_programs(site):
    edge = site.add_edge("till")
    folder = site.broker.config_path.parent
    (folder / "ca.crt").write_bytes(LabAuthority().certificate)
    site.broker.restart()
    wait_not_ready(site.cloud, "the broker refused our certificate")
    edge.wait_for_log("WARNING.*the broker refused our certificate")
