import dataclasses
import os
from pathlib import Path

import pytest

from stoker.config import Config, ServerConfig, resolve, settings_of
from stoker.errors import ConfigError


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("STOKER_")]:
        monkeypatch.delenv(name)


def from_toml(tmp_path, text, config_class=ServerConfig, encoding="utf-8", **given):
    path = tmp_path / "stoker.toml"
    path.write_bytes(text.encode(encoding))
    return resolve(config_class, given, path)


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_PORT", "2")
    monkeypatch.setenv("STOKER_THREADS", "2")
    monkeypatch.setenv("STOKER_PREFIX_CACHE", "Off")
    config = from_toml(tmp_path, 'model = "m"\nport = 1\nthreads = 1\nmax-num-seqs = 1', port="3", threads=None)
    assert config == ServerConfig(model="m", port=3, threads=2, max_num_seqs=1, prefix_cache=False)


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("2GiB", 2**31), ("2g", 2**31), ("1.5 MiB", 3 * 2**19), ("2GB", 2 * 10**9)]
)
def test_sizes(text, size):
    assert resolve(Config, {"model": "m", "kv_cache_memory": text}).kv_cache_memory == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("threads", 0),
        ("threads", "many"),
        ("threads", True),
        ("threads", 1.5),
        ("port", 65536),
        ("kv_cache_dtype", "bf16"),
        ("kv_cache_memory", "2 gallons"),
        ("kv_cache_memory", "0.9"),
        ("prefix_cache_memory", "0.9"),
        ("prefix_cache_memory", -1),
        ("offline", "perhaps"),
        ("api_key", ""),
        ("cors", ["example.com"]),
        ("cors", ["https://example.com/app"]),
        ("allowed_host", [1]),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        resolve(ServerConfig, {"model": "m", name: value})


def test_a_config_is_checked_and_frozen_however_it_is_made():
    with pytest.raises(ConfigError, match="max_num_seqs must be at least 1"):
        Config(model="m", max_num_seqs=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config(model="m").threads = 1


def test_unknown_settings_are_refused_with_a_suggestion(tmp_path):
    with pytest.raises(ConfigError, match=r"stoker.toml: unknown setting 'thread'; did you mean 'threads'"):
        from_toml(tmp_path, "thread = 2", model="m")
    with pytest.raises(ConfigError, match="unknown setting 'isq'; did you mean 'quant'"):
        from_toml(tmp_path, 'isq = "q4_k"', model="m")
    with pytest.raises(ConfigError, match="unknown setting 'port'"):
        resolve(Config, {"model": "m", "port": 1})


def test_a_servers_file_also_serves_other_commands(tmp_path):
    assert from_toml(tmp_path, 'model = "m"\nport = 1', Config) == Config(model="m")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    assert from_toml(tmp_path, 'model = "é"\r\n\r\nPort = 1\r\n', encoding=encoding) == ServerConfig(model="é", port=1)


def test_a_bad_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"stoker.toml is not valid TOML"):
        from_toml(tmp_path, "model = ")
    with pytest.raises(ConfigError, match=r"cannot read .*absent.toml"):
        resolve(Config, {}, tmp_path / "absent.toml")


def test_variables(monkeypatch, caplog):
    monkeypatch.setenv("STOKER_MODEL", "m")
    monkeypatch.setenv("STOKER_CORS", "https://a.example, https://b.example")
    monkeypatch.setenv("STOKER_THREADS", "")
    monkeypatch.setenv("STOKER_APIKEY", "secret")
    assert resolve(ServerConfig, {}) == ServerConfig(model="m", cors=("https://a.example", "https://b.example"))
    assert "ignoring STOKER_APIKEY; did you mean STOKER_API_KEY?" in caplog.text
    monkeypatch.setenv("STOKER_API_KEY", "")
    with pytest.raises(ConfigError, match="STOKER_API_KEY: api_key must not be empty"):
        resolve(ServerConfig, {})


def test_a_misspelt_key_does_not_leave_a_server_open(monkeypatch):
    monkeypatch.setenv("STOKER_APIKEY", "secret")
    wide = {"model": "m", "host": "0.0.0.0"}
    with pytest.raises(ConfigError, match=r"STOKER_APIKEY is unknown.*did you mean STOKER_API_KEY"):
        resolve(ServerConfig, wide)
    assert resolve(ServerConfig, wide | {"api_key": "given"}).api_key == "given"


def test_secrets_are_not_shown():
    assert "secret" not in repr(ServerConfig(model="m", api_key="secret", hf_token="secret"))


def test_every_setting_is_documented():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    assert [setting.flag for setting in settings_of(ServerConfig) if f"`{setting.flag}" not in manual] == []


def test_a_models_table_is_below_flags_and_above_the_rest_of_the_file(tmp_path):
    (file := tmp_path / "stoker.toml").write_text(
        'quant = "q8_0"\nsampling = { top_k = 1, top_p = 0.5 }\n'
        '[models.a]\nmodel = "x"\nquant = "q4_0"\nthreads = 3\nrevision = "v1"\nsampling = { top_k = 2, min_p = 0.1 }'
    )
    given = {"model": "a", "threads": 4, "sampling": "min_p=0.2"}
    first, other = resolve(ServerConfig, given | {"extra_model": "b"}, file).each_model()
    for config in (first, resolve(Config, given, file)):
        assert (config.model, config.quant, config.threads, config.revision) == ("x", "q4_0", 4, "v1")
        assert config.sampling_defaults == {"top_k": 2, "top_p": 0.5, "min_p": 0.2}
    assert (first.name, other.model, other.quant, other.revision) == ("a", "b", "q8_0", None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[models.a]\ntemperature = 1", "did you mean 'sampling.temperature'"),
        ("[models.a]\nport = 1", "port cannot be set for one model"),
        ("[models.qwen2.5]\nquant = 'q4_0'", "quote a name with a dot"),
        ("[models.a]\n[models.'A:latest']", "two tables"),
        ("[models.a]\nsampling.top_k = 0.5", "top_k must be a whole number"),
        ("models = ['a']", "a table of its own"),
        ("keep_alive = '5 minutes'", "a time such as"),
        ("keep_alive = nan", "a time such as"),
        ("revision = 'v1'", "revision needs a model"),
        ("alias = ['gpt-*']", "PATTERN=NAME"),
    ],
)
def test_mistakes_in_a_librarys_settings(tmp_path, text, cause):
    (file := tmp_path / "stoker.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        resolve(ServerConfig, {}, file)
