"""What the programs log."""

import asyncio
import json
import sys

from bus.access import BrokerAccess
from bus.address import parse_broker
from bus.client import MqttLogin, connect
from bus.link import BrokerLink
from lab.process import run
from lab.site import EDGECORE

JSON = ["--log-format=json"]


async def test_a_connection_that_keeps_being_taken_over_is_logged_once(broker, caplog, monkeypatch):
    monkeypatch.setattr("bus.link.backoff_seconds", lambda *_, **__: 0.05)
    address, login = parse_broker(broker.url), MqttLogin("till", None, BrokerAccess())
    connected = asyncio.Queue()
    link = BrokerLink([address], login, ["a"], print, lambda: connected.put_nowait(None))
    running = asyncio.create_task(link.run(lambda: None))
    await connected.get()
    warnings = []
    for _ in range(6):
        async with connect(address, login, ["a"], print):
            await connected.get()
        warnings.append(caplog.text.count("lost the broker"))
    running.cancel()
    await asyncio.wait([running])
    assert warnings[0] == 1
    assert warnings[2] == warnings[-1]


NOISY = """
import logging, threading, warnings
from kubetether.cli import make_app, run_app
app = make_app("noisy", "")
@app.command()
def go():
    logging.getLogger("aiohttp").warning("two\\nlines \\x1b[2J")
    warnings.warn("old")
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    raise KeyError("boom")
run_app(app)
"""


def test_json_logs_hold_libraries_warnings_crashes_and_the_final_error(tmp_path):
    crashed = run([sys.executable, "-c", NOISY, "go", *JSON], check=False)
    library, warning, thread, crash = map(json.loads, crashed.stderr.splitlines())
    assert (library["logger"], library["message"]) == ("aiohttp", "two\nlines \x1b[2J")
    assert "UserWarning: old" in warning["message"]
    assert "ZeroDivisionError" in thread["traceback"]
    assert (crashed.returncode, crash["level"]) == (1, "error")
    assert "KeyError: 'boom'" in crash["traceback"]

    refused = run([*EDGECORE, "get", f"--data-dir={tmp_path}", *JSON], check=False)
    assert (refused.returncode, json.loads(refused.stderr)["level"]) == (1, "error")
