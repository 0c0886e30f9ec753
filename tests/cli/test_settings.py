"""Settings precedence (flag, environment variable, config file) and validation."""

import pytest
from support.command_process import CommandProcess

from volstream import EngineSettings
from volstream.producers.simulator import simulate_market
from volstream.stream.errors import SettingsError


def test_flag_overrides_environment_which_overrides_config_file(tmp_path):
    simulate_market(2).tape().to_csv(tmp_path / "tape.csv", index=False)
    (tmp_path / "volstream.toml").write_text('out = "file.csv"')
    cases = [
        ([], {}, "file.csv"),
        ([], {"VOLSTREAM_OUT": "variable.csv"}, "variable.csv"),
        (["--out", "flag.csv"], {"VOLSTREAM_OUT": "variable.csv"}, "flag.csv"),
    ]
    for flags, env, expected_file in cases:
        assert (
            f"to {expected_file}"
            in CommandProcess(tmp_path, "volstream", "replay", "tape.csv", *flags, **env).wait_for_exit()
        )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('kafak = "x"', "kafak"),
        ("grace_seconds = true1", "line 1"),
        ("[calendars]\nSPY = 5", "calendar of SPY"),
        pytest.param("models = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="nested arrays"),
        pytest.param("a" + ".a" * 5000 + " = 1", "nested too deeply", id="nested tables"),
        pytest.param("grace_seconds" + ".a" * 990 + " = 1", "grace_seconds", id="nested value"),
    ],
)
def test_invalid_config_file_is_rejected_with_cause(tmp_path, text, cause):
    (tmp_path / "volstream.toml").write_text(text)
    output = CommandProcess(tmp_path, "volstream", "replay", "tape.csv").wait_for_exit(code=1)
    assert cause in output
    assert "Traceback" not in output


def test_calendar_lookup_accepts_symbol_aliases():
    settings = EngineSettings(calendars={"^GSPC": "CMES", "isf": "XLON"})
    actual = [settings.get_calendar_name(symbol) for symbol in ("SPX", "I:SPX", "ISF", "^N225", "OTHER")]
    assert actual == ["CMES", "CMES", "XLON", "XTKS", "XNYS"]
    assert [settings.find_calendar_name(symbol) for symbol in ("ISF", "OTHER")] == ["XLON", None]
    assert EngineSettings("XHKG").get_calendar_name("SPX") == "XHKG"
    with pytest.raises(SettingsError, match="calendar of SPX"):
        EngineSettings(calendars={"SPX": ""})
