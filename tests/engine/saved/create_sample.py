"""Write a release's populated sample and its layout listing: `python create_sample.py RELEASE`.

Run it once, with that release on PYTHONPATH. All data is simulated.
"""

import gzip
import json
import sys
import zlib
from datetime import datetime, timedelta
from pathlib import Path

import msgspec
import numpy as np

from volstream import Books, Engine, Position
from volstream.producers.simulator import simulate_market, simulate_markets

SAMPLE_DIRECTORY = Path(__file__).parent
PRICE_KEYS = ("price", "open", "high", "low")
BARS_AFTER_SAVE = 200
# Both are session closes. The second dividend is declared before the save and takes effect after it.
DIVIDEND_BARS_LEFT = (30 * 78, 78)


def create_event(event_type, time, **fields):
    event = {"type": event_type, "symbol": "SIM", "time": time, **fields}
    return json.loads(msgspec.json.encode(event))


def generate_daily_history(last_price):
    tape = simulate_market(300, 5, start="2021-10-01", implied=False).tape()
    days = tape.groupby(tape["time"].dt.date).agg(
        {"time": "last", "close": "last", "open": "first", "high": "max", "low": "min"}
    )
    scale = last_price / days["close"].iloc[-1]
    for time, *prices in days.itertuples(index=False):
        scaled = {key: float(price * scale) for key, price in zip(PRICE_KEYS, prices, strict=True)}
        yield create_event("tick", time.to_pydatetime(), daily=True, **scaled)


def generate_events(market):
    """Return the events, and the number to process before saving."""
    source, rng = json.loads(msgspec.json.encode(market.batch.to_events())), np.random.default_rng(0)
    ticks = [event for event in source if event["type"] == "tick"]
    events, scale, save_index = list(generate_daily_history(ticks[0]["open"])), 1.0, 0
    remaining_bar_count = len(ticks)
    for event in source:
        if event["type"] != "tick":
            events.append(event)
            continue
        remaining_bar_count -= 1
        time = datetime.fromisoformat(event["time"])
        event = event | {key: event[key] * scale for key in PRICE_KEYS} | {"delay": 2.0}
        if remaining_bar_count % 13 == 0:
            events.append(create_event("signal", time, name=f"signal_{remaining_bar_count % 2}", value=rng.normal()))
        if remaining_bar_count in (3000, 1500, 400):
            announcement_time = time + timedelta(hours=96 + 1)
            events.append(create_event("announcement", time, at=announcement_time, kind="product_launch"))
        if remaining_bar_count - 200 in DIVIDEND_BARS_LEFT:
            events.append(create_event("adjustment", time, at=ticks[199 - remaining_bar_count]["time"], factor=0.99))
        if remaining_bar_count in DIVIDEND_BARS_LEFT:
            scale *= 0.99
        if remaining_bar_count == BARS_AFTER_SAVE:
            next_bar, outlier = time + timedelta(minutes=4), event["price"] * 0.9
            events += [
                create_event("announcement", time, at=time + timedelta(days=20), kind="earnings"),
                event | {"price": outlier, "low": outlier},
                create_event("signal", next_bar, name="signal_0", value=1.5),
                create_event("implied", next_bar, tenor="30d", index=0.19),
                create_event("implied", next_bar, iv_10d=0.17, iv_30d=0.18, iv_90d=0.19),
                event | create_event("tick", time + timedelta(days=28)),
            ]
            save_index = len(events)
        else:
            events.append(event)
    return events, save_index


def list_layouts(symbol_state, book_states):
    envelope = msgspec.msgpack.decode(symbol_state)
    contents = [msgspec.msgpack.decode(msgspec.msgpack.decode(state)["content"]) for state in book_states]
    book, member = contents[0], contents[-1]
    descriptions = {
        "symbol_state": envelope["layout"],
        "forecast": envelope["row_layout"],
        "member": member["state"][0],
        "progress": member["progress"][0],
        "report": member["queue"][0],
        "ledger": book["state"][0],
        "holding": book["holdings"][0],
    }
    return {name: msgspec.msgpack.decode(zlib.decompress(data)) for name, data in descriptions.items()}


def write_listing(release, layouts):
    """Write one line per field: its path, type, axes and number of schema changes."""
    sections = []
    for name, layout in layouts.items():
        lines = ",\n".join(
            f"  {json.dumps(path)}: {json.dumps([dtype, axes, changes])}"
            for path, (dtype, _, axes, _, changes) in layout["fields"].items()
        )
        sections.append(f'"{name}": {{"revision": {layout.get("revision", 0)}, "fields": {{\n{lines}\n}}}}')
    (SAMPLE_DIRECTORY / "layouts" / f"{release}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def write_sample(release):
    options = {"SIM": {"indexes": True, "earnings": True}, "PEER": {"volatility": 0.3}}
    markets = simulate_markets(90, 1, options, start="2023-01-03")
    events, save_index = generate_events(markets["SIM"])
    engine = Engine()
    earlier_records = engine.update_many(events[:save_index])
    symbol_state, save_time = engine.save("SIM"), earlier_records[-1].time
    books = Books(
        [
            Position("desk", "SIM", quantity=-20, multiplier=50, limit=30_000),
            Position("desk", "PEER", value=400_000),
            Position("desk", "SIM", quantity=-25, multiplier=50, time=save_time - timedelta(hours=1)),
            Position("desk", "SIM", quantity=10, multiplier=50, time=save_time + timedelta(days=1)),
        ]
    )
    # PEER's later records wait for SIM's, so they are saved in its queue.
    books.add_records([*earlier_records, *engine.update_many(markets["PEER"].batch.to_events())])
    list(books.publish())
    book_states = [books.save(name) for name in books.take_changed()]
    records = engine.update_many(events[save_index:])
    books.add_records(records)
    book_records = [record for batch in books.finish() for record in batch.records()]
    sample = {
        "symbol_state": symbol_state,
        "book_states": book_states,
        "events": events[save_index:],
        "records": select_records(records),
        "book_records": select_records(book_records),
    }
    data = gzip.compress(msgspec.msgpack.encode(sample), mtime=0)
    (SAMPLE_DIRECTORY / f"{release}.populated.gz").write_bytes(data)
    write_listing(release, list_layouts(symbol_state, book_states))


def select_records(records):
    """Return (index, record) for the first three records, the last, and every twentieth."""
    indices = sorted({0, 1, 2, len(records) - 1, *range(0, len(records), 20)})
    return [(index, json.loads(msgspec.json.encode(records[index]))) for index in indices]


if __name__ == "__main__":
    write_sample(sys.argv[1])
