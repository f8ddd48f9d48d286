"""The control API's guards, and the settings of `stoker fleet serve`."""

import shutil
import stat
import sys

import pytest
from typer.testing import CliRunner

from stoker.cli import fleet as commands
from stoker.config import FleetConfig, settings_of
from stoker.errors import ConfigError, StokerError
from stoker.fleet.intake import submit
from stoker.fleet.startup import open_fleet
from tests.fleet.control_process import BRIEF, SMALL
from tests.fleet.front import front
from tests.fleet.rig import ADMIN, add_deployed, bare_fleet
from tests.fleet.services import wait_for
from tests.support import ROOT

REMOTE = ADMIN | {"x-forwarded-for": "127.0.0.2"}


@pytest.fixture
def api(tmp_path, backing):
    with bare_fleet(tmp_path, allowed_folder=(str(tmp_path / "open"),), **backing) as fleet, front(fleet) as http:
        http.fleet = fleet
        yield http


def test_changes_need_the_admin_key(api):
    name = add_deployed(api.fleet, "model")
    before = api.fleet.store.releases()
    changes = [f"/models/{name}/{change}" for change in ("deactivate", "redeploy", "teardown", "promote")]
    for path in ("/models/submit", "/aliases/production/rollback", *changes):
        for headers in ({}, {"authorization": "Bearer wrong"}):
            assert api.post(path, json={"model_repo": "a/b"}, headers=headers).status_code == 401
    assert api.fleet.store.releases() == before
    assert all(api.get(path).is_success for path in ("/health", "/models", f"/models/{name}/logs", "/aliases"))


def test_a_remote_submitter_is_kept_to_the_allowed_folders(api, tmp_path, tiny_checkpoint):
    outside = tiny_checkpoint[0]
    inside, beside = (shutil.copytree(outside, tmp_path / name / "model") for name in ("open", "open-too"))
    (tmp_path / "open" / "link").symlink_to(outside)
    mixed = shutil.copytree(outside, tmp_path / "open" / "mixed")
    (mixed / "tokenizer.json").unlink()
    (mixed / "tokenizer.json").symlink_to(outside / "tokenizer.json")

    def status(model, headers=REMOTE, **fields):
        return api.post("/models/submit", json={"model_repo": str(model)} | fields, headers=headers).status_code

    refused = [outside, beside, tmp_path / "open/link", mixed, tmp_path / "open/../open-too/model", tmp_path / "absent"]
    assert [status(each) for each in refused] == [403] * len(refused)
    assert status(inside, reward_model=str(outside)) == 403
    assert [status(each, ADMIN) for each in (tmp_path / "absent", tmp_path / "open", "not a hub id")] == [400] * 3
    assert api.fleet.store.releases() == []
    assert [status(inside), status("team/model"), status(outside, ADMIN)] == [200] * 3


def test_a_record_can_be_submitted_again(api):
    record = api.get(f"/models/{add_deployed(api.fleet, 'model', formatter={}, best_of=3)}").json()
    again = api.post("/models/submit", json=record, headers=ADMIN).json()
    assert (again["submission_id"], again["status"]) == ("model_v2", "pending")
    assert api.fleet.store.get("model_v2").submission == api.fleet.store.get("model_v1").submission


def test_a_new_home_releases_models_until_its_memory_budget_is_spent(tmp_path, tiny_checkpoint):
    config = FleetConfig(home=str(tmp_path), memory_budget=320 * 2**20, release_quant="none", **SMALL)
    with open_fleet(config) as fleet:
        with pytest.raises(ConfigError, match="another"), open_fleet(config):
            pass
        for _ in range(2):
            submit(fleet, {"model_repo": str(tiny_checkpoint[0]), "generation_params": BRIEF}, remote=False)
        wait_for(lambda: not fleet.store.releases("pending"))
        first, second = fleet.store.releases()
        assert (first.status, second.status, fleet.deployer.names()) == ("deployed", "failed", {first.submission_id})
        assert "of the memory budget of 320" in second.reason
        assert [each.name for each in tmp_path.glob("*/*")] == [first.artifact_prefix]
    assert fleet.config.admin_key == (tmp_path / "admin-key").read_text()
    assert stat.S_IMODE((tmp_path / "admin-key").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("setting", "text", "cause"),
    [
        ("serve_config", "port = 1", "port cannot be set for every deployment"),
        ("safety_prompts", "\n \n", "has no prompts"),
        ("home", "", "cannot use .* as the fleet's home"),
        ("artifacts", "", "cannot use"),
        ("database", "", "database must be like"),
    ],
)
def test_bad_settings_are_refused_at_the_start(tmp_path, setting, text, cause):
    (file := tmp_path / "file").write_text(text)
    config = FleetConfig(**{"home": str(tmp_path / "home"), setting: str(file)})
    with pytest.raises(StokerError, match=cause), open_fleet(config):
        pass


def test_without_its_extra_the_command_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "dbos", None)
    assert "pip install 'stoker[fleet]'" in str(CliRunner().invoke(commands.app, ["serve"]).exception)


def test_every_setting_is_documented():
    manual = (ROOT / "docs/cli.md").read_text().split("\n## Fleet settings\n")[1].split("\n## ")[0]
    assert [setting.flag for setting in settings_of(FleetConfig) if f"`{setting.flag}" not in manual] == []
