"""The two programs as processes, with no server."""

import os
import subprocess
import sys

import pytest

from kubetether import __version__
from lab.ports import reserved_port
from lab.process import run
from lab.site import CLOUDCORE, EDGECORE
from proto.token import JoinToken

TOKEN = JoinToken.from_random(bytes(5), bytes(20), "00" * 32).reveal()


@pytest.mark.parametrize(("program", "name"), [(CLOUDCORE, "cloudcore"), (EDGECORE, "edgecore")])
def test_version_and_help(program, name):
    assert run([*program, "--version"]).stdout == f"{name} {__version__}\n"
    assert "Example" in run(program).stdout


def test_the_shell_completes_flags():
    asking = {"_EDGECORE_COMPLETE": "complete_bash", "COMP_WORDS": "edgecore join --da", "COMP_CWORD": "2"}
    done = subprocess.run(EDGECORE, env=os.environ | asking, capture_output=True, text=True)
    assert done.stdout.split() == ["--data-dir"]


@pytest.mark.parametrize(
    ("url", "flags", "said"),
    [
        ("https://{}", [], "connection refused"),
        ("http://{}", [], "https://HOST:PORT"),
        ("{}", [], "https://HOST:PORT"),
        ("https://127.0.0.1:99999", [], "https://HOST:PORT"),
        ("https://{}", ["--token", TOKEN[:-3]], "cut short"),
        ("https://{}", ["--node", "Till_1"], "not a valid Node name"),
        ("https://{}", ["--data-dir", "/dev/null"], "Not a directory"),
    ],
)
def test_a_wrong_join_is_one_line_and_leaves_nothing(tmp_path, url, flags, said):
    with reserved_port() as port:
        usual = [url.format(f"127.0.0.1:{port}"), "--token", TOKEN, "--node=a", f"--data-dir={tmp_path}/d"]
        done = run([*EDGECORE, "join", *usual, *flags], check=False)
    assert done.returncode == 1 and said in done.stderr and done.stderr.count("\n") == 1
    assert TOKEN[:30] not in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", [None, "not: [yaml", "just words"])
def test_a_wrong_kubeconfig_is_one_line(tmp_path, text):
    if text:
        (tmp_path / "wrong").write_text(text)
    done = run([*CLOUDCORE, "token", "--kubeconfig", tmp_path / "wrong"], check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "kubeconfig" in done.stderr


def test_the_daemon_starts_without_the_large_libraries(tmp_path):
    command = [sys.executable, "-X", "importtime", *EDGECORE[1:], "run", f"--data-dir={tmp_path}"]
    log = run([*command, "--listen=127.0.0.1:0"], check=False).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "has not joined" in log and "typer" in imported
    # From 0.29 on typer loads pydantic, which would take 9 of edgecore's 65 MiB.
    assert not imported & {"rich", "cryptography", "kubernetes_asyncio", "pydantic"}


def test_the_process_that_makes_certificates_loads_no_server():
    script = "import sys, edgecore.localapi.certificate; print('aiohttp' in sys.modules)"
    assert run([sys.executable, "-c", script]).stdout == "False\n"
