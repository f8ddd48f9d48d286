import re

import pytest
import typer
from typer.testing import CliRunner

from stoker.cli import app
from stoker.config import FleetConfig, Group, ServerConfig, settings_of


def help_of(*words):
    result = CliRunner().invoke(app, [*words, "-h"])
    assert result.exit_code == 0, result.output
    return result.output


def test_every_command_answers_to_h(capsys):
    root = typer.main.get_command(app)  # once, since it takes a while

    def check(command, words):
        assert root.main([*words, "-h"], "stoker", standalone_mode=False) == 0
        assert capsys.readouterr().out.startswith(" ".join(["Usage: stoker", *words, "[OPTIONS]"]))
        for word, each in getattr(command, "commands", {}).items():
            check(each, [*words, word])

    check(root, [])


@pytest.mark.parametrize(("words", "config"), [(["serve"], ServerConfig), (["fleet", "serve"], FleetConfig)])
def test_a_servers_help_has_each_setting_once_under_a_heading_and_the_common_ones_first(words, config):
    text, settings = help_of(*words), settings_of(config)
    flags = re.findall(r"^  (?:-\w+, )*(--[\w-]+)", text, re.MULTILINE)
    assert flags[:3] == ["--port", "--host", "--api-key"]
    assert sorted(flags) == sorted(["--config", "--help", *(each.flag for each in settings)])
    groups = [each for each in Group if any(setting.about.group == each for setting in settings)]
    assert re.findall(r"^(\S.*):$", text.partition("\nOptions:\n")[2], re.MULTILINE) == groups
    assert [each.name for each in settings if each.about.group is None] == []
