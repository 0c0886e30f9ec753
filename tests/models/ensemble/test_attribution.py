from volstream import Engine
from volstream.producers.simulator import simulate_market
from volstream.stream.times import HOUR


def test_end_of_pre_event_damping_is_not_attributed_to_the_calendar():
    rows = Engine().run(simulate_market(300, seed=6, start="2022-01-03", implied=False).batch).rows
    is_before_fomc = (rows["next_announcement"] == b"fomc") & (rows["next_announcement_time"] - rows["time"] < HOUR)
    assert is_before_fomc.sum() > 50
    assert abs(rows["change_calendar"][is_before_fomc].mean()) < 0.02
