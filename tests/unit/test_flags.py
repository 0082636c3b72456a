"""Help, completion and --config, for every command and flag that the two programs have."""

import importlib
import re
import sys

import pytest
import typer

from kubetether import cli

pytestmark = pytest.mark.parametrize("program", ["cloudcore", "edgecore"])


@pytest.fixture
def root(program, monkeypatch):
    """The program's command tree, as `run_app` completes it."""
    built, build = [], typer.main.get_command
    monkeypatch.setattr(typer.main, "get_command", lambda app: built.append(build(app)) or built[-1])
    monkeypatch.setattr(cli, "setup_logging", lambda level: None)
    monkeypatch.setattr(sys, "argv", [program, "--version"])
    with pytest.raises(SystemExit):
        importlib.import_module(f"{program}.cli").main()
    return built[0]


def commands(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*words, name))
        else:
            yield (*words, name), command


def test_every_command_has_an_example_whose_flags_exist(program, root):
    for words, command in commands(root):
        examples = re.findall(rf"{program} {' '.join(words)}\b(.*)", command.help.partition("Example")[2])
        assert examples, words
        known = {name for flag in command.params for name in flag.opts}
        for example in examples:
            assert set(re.findall(r"--[a-z-]+", example.partition(" -- ")[0])) <= known
        assert all(flag.help for flag in cli._flags(command).values()), words


def test_the_shell_completes_every_commands_flags(program, root, monkeypatch, capsys):
    monkeypatch.setenv(f"_{program.upper()}_COMPLETE", "complete_bash")
    for words, _ in commands(root):
        monkeypatch.setenv("COMP_WORDS", f"{program} {' '.join(words)} --log")
        monkeypatch.setenv("COMP_CWORD", str(len(words) + 1))
        capsys.readouterr()
        with pytest.raises(SystemExit):
            root.main([], prog_name=program)
        assert capsys.readouterr().out.split() == ["--log-level", "--log-format"]


def sample(flag):
    if flag.metavar == "DURATION":
        return "7m"
    if flag.metavar == "NAMESPACE/NAME":
        return "shop/login"
    return "true" if flag.is_flag else str(getattr(flag.type, "choices", ["7"])[-1])


def test_every_flag_reads_from_an_untidy_config_as_from_the_command_line(root, tmp_path):
    path = tmp_path / "config.yaml"
    for words, command in commands(root):
        flags = {name: flag for name, flag in cli._flags(command).items() if name != "config"}
        arguments = ["x" for each in command.params if each.required and each not in flags.values()]
        typed = [f"--{name}" if flag.is_flag else f"--{name}={sample(flag)}" for name, flag in flags.items()]
        lines = [f'{name}: "{sample(flag)}"  # why\r\n' for name, flag in flags.items()]
        path.write_bytes("".join(["# ours\r\n", *lines]).encode("utf-8-sig"))
        from_file = command.make_context(words[-1], [*arguments, f"--config={path}"]).params
        assert from_file == command.make_context(words[-1], [*arguments, *typed]).params
        for name in flags:
            path.write_text(f"{name}x: 7")
            with pytest.raises(cli.UserError, match=f"unknown key '{name}x'; did you mean '{name}'"):
                command.make_context(words[-1], [*arguments, f"--config={path}"])
