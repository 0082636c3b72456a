"""Joining at first boot, and renewing over HTTPS."""

import asyncio
import dataclasses
import logging
import sys
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import pytest

from cloudcore.trust.certificates import Authority
from edgecore.identity.files import load_identity
from edgecore.identity.first_boot import ensure_joined
from edgecore.identity.renewal import renew_over_https
from kubetether.backoff import Backoff
from kubetether.errors import UserError
from lab.ports import reserved_port
from lab.process import run
from lab.site import EDGECORE
from lab.waiting import until
from support.join_server import serving


async def test_first_boot_retries_through_each_fault_and_logs_it_once(cloud, tmp_path, caplog, monkeypatch):
    tries = asyncio.Queue()
    monkeypatch.setattr(Backoff, "next", lambda self: tries.put_nowait(None) or 0.01)
    file, folder, expired = tmp_path / "token", tmp_path / "a", await cloud.mint(timedelta(0))

    async def fails_twice(message):
        while message not in caplog.text:
            await tries.get()
        while not tries.empty():
            tries.get_nowait()
        await tries.get()

    with reserved_port() as port:
        async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
            joining = tasks.create_task(
                ensure_joined(f"https://127.0.0.1:{port}", file, "till", folder, None)
            )
            await fails_twice("No such file")
            file.write_text("")
            await fails_twice("is empty")
            file.write_text(expired.reveal())
            await fails_twice("connection refused")
            async with serving(cloud.routes, cloud.authority, port=port):
                await fails_twice("expired at")
                file.write_text(f"\ufeff{cloud.token.reveal()}\r\n")
                await joining
    assert load_identity(folder).node == "till"
    assert len([record for record in caplog.records if record.levelno >= logging.WARNING]) == 4
    assert expired.secret not in caplog.text


async def test_neither_step_loads_cryptography_and_a_second_boot_needs_no_token(cloud, tmp_path):
    (tmp_path / "token").write_text(cloud.token.reveal())
    script = """if True:
        import asyncio, pathlib, sys
        from edgecore.identity.first_boot import ensure_joined
        from edgecore.identity.files import load_identity
        from edgecore.identity.renewal import renew_over_https
        folder = pathlib.Path(sys.argv[2])
        for _ in range(2):
            asyncio.run(ensure_joined(sys.argv[1], folder / "token", "till", folder, None))
            (folder / "token").unlink(missing_ok=True)
        print(asyncio.run(renew_over_https(load_identity(folder), folder, None)).node, "cryptography" in sys.modules)
    """
    done = await asyncio.to_thread(run, [sys.executable, "-c", script, cloud.url, tmp_path])
    assert (done.stdout, done.stderr) == ("till False\n", "")


async def test_join_removes_the_token_file_only_if_asked_and_joined(cloud, tmp_path):
    file, expired = tmp_path / "token", await cloud.mint(timedelta(0))
    join = [
        *EDGECORE,
        "join",
        cloud.url,
        f"--token-file={file}",
        "--node=till",
        f"--data-dir={tmp_path}/data",
    ]
    for token, flags, stays in [
        (expired, ["--remove-token-file"], True),
        (cloud.token, [], True),
        (cloud.token, ["--remove-token-file"], False),
    ]:
        file.write_text(token.reveal())
        done = await asyncio.to_thread(run, [*join, *flags], check=False)
        assert (done.returncode == 0, file.exists()) == (token is cloud.token, stays)


async def test_renewal_needs_only_the_key_and_its_node(cloud, cluster, tmp_path):
    old = await cloud.join("till", tmp_path)
    without_certificate = dataclasses.replace(old, credentials=old.credentials._replace(certificate=b""))
    new = await renew_over_https(without_certificate, tmp_path, None)
    assert new == load_identity(tmp_path) and new.cloud_url == cloud.url
    assert new.credentials.key == old.credentials.key
    assert new.credentials.certificate != old.credentials.certificate

    async with serving(cloud.routes, Authority.generate()) as url:
        with pytest.raises(UserError, match="no certificate from a CA that this device trusts"):
            await renew_over_https(dataclasses.replace(new, cloud_url=url), tmp_path, None)
    cluster.api.delete("Node", "till")
    with pytest.raises(UserError, match="Node till was deleted"):
        await renew_over_https(new, tmp_path, None)
    assert load_identity(tmp_path) == new


@asynccontextmanager
async def tunnel_to(port, asked):
    """An HTTP proxy that wants the login a:b, and leads every name to one port."""

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if b"Basic YTpi" not in head:
            writer.write(b"HTTP/1.1 407 Login\r\nContent-Length: 0\r\n\r\n")
            writer.close()
            return
        asked.append(head.split()[1].decode())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_join_and_renewal_go_through_a_proxy(cloud, tmp_path, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "token").write_text(cloud.token.reveal())
    asked = []
    with reserved_port() as closed:
        url = f"https://127.0.0.1:{closed}"
        async with tunnel_to(int(cloud.url.rpartition(":")[2]), asked) as proxy:
            with pytest.raises(UserError, match=r"proxy refuses the login \(HTTP 407\)"):
                await cloud.join("till", tmp_path, url=url, proxy=f"http://a:wrong@{proxy}")
            flags = [
                f"--token-file={tmp_path}/token",
                f"--proxy=http://a:b@{proxy}",
                f"--data-dir={tmp_path}",
            ]
            await asyncio.to_thread(run, [*EDGECORE, "join", url, "--node=till", *flags])
            await renew_over_https(load_identity(tmp_path), tmp_path, f"http://a:b@{proxy}")
        with pytest.raises(UserError, match="through the proxy: connection refused"):
            await cloud.join("till", tmp_path, proxy=f"http://127.0.0.1:{closed}")
    assert asked == [f"127.0.0.1:{closed}"] * 3


def test_run_joins_once_the_token_file_appears(site, tmp_path):
    flags = [f"--join={site.cloud.url}", f"--token-file={tmp_path}/token", "--node=till"]
    edge = site.add_edge("till", start=False, flags=flags)
    edge.edgecore("reset", "--yes")
    site.api.delete("Node", "till")
    edge.start(wait=False)
    until(lambda: "cannot read the token file" in edge.log(), "edgecore to miss the token")
    (tmp_path / "token").write_text(site.cloudcore("token", "--label=region=north").stdout)
    edge.wait_synced()
    assert edge.api.get("Node", "till")["metadata"]["labels"]["region"] == "north"
