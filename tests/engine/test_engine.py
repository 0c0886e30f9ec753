"""The checks of the `Engine` interface."""

import msgspec
import pytest
from support.engine_runs import make_bar

from volstream import Engine, EngineSettings, UnknownSymbolError
from volstream.stream.errors import EventError, StateError

BAR = make_bar("09:35", 100)


def test_update_many_past_max_symbols_processes_nothing():
    engine = Engine(EngineSettings(max_symbols=2))
    engine.update(BAR)
    events = [make_bar("09:40", 100), *(msgspec.structs.replace(BAR, symbol=symbol) for symbol in "AB")]
    with pytest.raises(EventError, match="'B' exceeds the limit of 2"):
        engine.update_many(events)
    assert (engine.symbols, engine.counts["used"]) == (["SPX"], 1)
    assert len(engine.update_many(events[:2])) == 2


@pytest.mark.parametrize("method", ["intraday_profile", "model_state", "save", "counts_of"])
def test_unknown_symbol_raises_and_is_not_added(method):
    engine = Engine()
    with pytest.raises(UnknownSymbolError, match=r"^the engine has no symbol 'TYPO'$"):
        getattr(engine, method)("TYPO")
    assert engine.symbols == []


def test_fingerprint_covers_the_custom_sessions_of_the_symbols_calendar():
    default, other_calendar, closed, shortened = (
        Engine(EngineSettings(sessions=sessions)).update(BAR)[0].settings
        for sessions in (
            {},
            {"XLON": {"2024-01-03": "closed"}},
            {"XNYS": {"2024-01-03": "closed"}},
            {"XNYS": {"2024-01-03": "09:30-12:00"}},
        )
    )
    assert default == other_calendar and len({default, closed, shortened}) == 3


def test_any_flipped_bit_in_the_header_of_a_saved_state_is_rejected():
    engine = Engine()
    engine.update(BAR)
    data = engine.save("SPX")
    for bit_index in range(8 * data.index(b"latest")):
        corrupt = bytearray(data)
        corrupt[bit_index // 8] ^= 1 << bit_index % 8
        with pytest.raises(StateError):
            engine.restore(bytes(corrupt))
