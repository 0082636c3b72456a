import os

import pytest

from edgecore.identity.token_file import discard_token_file, read_token_file
from kubetether.errors import UserError
from proto.token import JoinToken


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}", "{}\r\n", "\r\n {} \r\n\r\n", "{}\r\n\x1a"])
def test_a_token_file_may_come_from_any_editor(tmp_path, encoding, form):
    text = JoinToken.from_random(bytes(5), bytes(20), "00" * 32).reveal()
    (tmp_path / "token").write_bytes(form.format(text).encode(encoding))
    assert read_token_file(tmp_path / "token") == text


def test_a_wrong_token_file_is_named_and_never_quoted(tmp_path):
    token = JoinToken.from_random(bytes(5), bytes(range(20)), "00" * 32)
    (tmp_path / "cut").write_text(token.reveal()[:-1])
    os.mkfifo(tmp_path / "pipe")
    for name, said in [
        ("cut", "cut short"),
        ("pipe", "empty"),
        (".", "directory"),
        (token.reveal(), "No such"),
    ]:
        with pytest.raises(UserError, match=said) as caught:
            read_token_file(tmp_path / name)
        assert token.secret not in str(caught.value)


def test_only_a_regular_file_with_a_token_is_discarded(tmp_path, caplog):
    (tmp_path / "token").write_text(JoinToken.from_random(bytes(5), bytes(20), "00" * 32).reveal())
    (tmp_path / "notes").write_text("not a token")
    (tmp_path / "link").symlink_to("token")
    os.mkfifo(tmp_path / "pipe")
    for name in ("notes", "link", "pipe", "token", "token"):
        discard_token_file(tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {"notes", "link", "pipe"}
    assert caplog.text.count("the token file was not removed") == 3
