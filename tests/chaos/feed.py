"""The input of a chaos run: events sent directly to the events topic, and trades sent through the bridge."""

import json
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from volstream.producers.kafka.publisher import Publisher
from volstream.producers.simulator import simulate_market
from volstream.stream.kafka.connection import open_producer
from volstream.stream.kafka.internals import close_producer
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.events import MAX_DELAY_SECONDS

SOURCE_TOPIC = "trades"
SOURCE_PARTITION_COUNT = 4
TIMEOUT_SECONDS = 900
# The trades cover the last few days, with a declared feed delay of a week. No bar therefore closes on the wall clock
# and no constituent becomes overdue, however long a fault lasts, so the expected result is deterministic.
DELAY_SECONDS = MAX_DELAY_SECONDS


class ChaosFeed:
    """Simulated events, sent in chunks. `keyed` keys the trades by symbol, instead of using random partitions."""

    def __init__(self, rng, symbols, days, keyed, implied):
        self.rng, self.keyed = rng, keyed
        self.direct_batches = {
            symbol: simulate_market(days, seed, symbol, implied=implied).batch
            for seed, symbol in enumerate(f"S{index:02}" for index in range(symbols))
        }
        self.bridged_bars = {
            symbol: _simulate_recent_bars(symbol, seed, min(days // 5, 5))
            for seed, symbol in enumerate(f"B{index:02}" for index in range(symbols // 2))
        }
        self.batches = self.direct_batches | {
            symbol: EventBatch.from_events(symbol, bars) for symbol, bars in self.bridged_bars.items()
        }
        self.invalid_trade_ids = []

    def connect(self, kafka, namespace):
        timeout_ms = TIMEOUT_SECONDS * 1000
        self._source_producer = open_producer(kafka, delivery_timeout_ms=timeout_ms, request_timeout_ms=5000)
        self._publisher = Publisher(kafka, namespace, timeout_seconds=TIMEOUT_SECONDS)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        close_producer(self._source_producer)
        self._publisher.__exit__(*exception_info)

    def send_events(self, chunk_index, chunk_count):
        """Send one chunk of each symbol's events, in records of mixed sizes, duplicating about 2% of them."""
        for batch in self.direct_batches.values():
            start, end = (len(batch) * chunk_index // chunk_count, len(batch) * (chunk_index + 1) // chunk_count)
            while start < end:
                record_events = batch[start : min(start + self.rng.choice([1, 1, 1, 5, 80]), end)]
                for _ in range(2 if self.rng.random() < 0.02 else 1):
                    self._publisher.send_batch(record_events)
                start += len(record_events)

    def send_trades(self, chunk_index, chunk_count):
        """Send one chunk of trades, four per bar in random order. Each chunk but the last leaves a bar open."""
        bar_count = len(next(iter(self.bridged_bars.values())))
        for bar_index in range(bar_count * chunk_index // chunk_count, bar_count * (chunk_index + 1) // chunk_count):
            futures = []
            for symbol, bars in self.bridged_bars.items():
                bar = bars[bar_index]
                trades = list(zip((-290, -200, -100, 0), (bar.open, bar.high, bar.low, bar.price), strict=True))
                for seconds, price in [*self.rng.sample(trades, 4), *[(9, bar.price)] * (bar_index == bar_count - 1)]:
                    futures.append(self._send_trade(symbol, {"ts": bar.time.timestamp() + seconds, "px": str(price)}))
            if self.rng.random() < 0.05:
                self.invalid_trade_ids.append(bar_index)
                futures.append(self._send_trade("B00", {"ts": "never", "px": bar_index}))
            # Across partitions, only waiting for acknowledgements preserves the order.
            for future in futures if not self.keyed or bar_index == bar_count - 1 else ():
                future.get(TIMEOUT_SECONDS)

    def _send_trade(self, symbol, trade):
        routing = {"key": symbol.encode()} if self.keyed else {"partition": self.rng.randrange(SOURCE_PARTITION_COUNT)}
        return self._source_producer.send(SOURCE_TOPIC, json.dumps({"ric": symbol, **trade}).encode(), **routing)


def _simulate_recent_bars(symbol, seed, days):
    first_day = datetime.now(UTC).date() - timedelta(days)
    market = simulate_market(days, seed, symbol, "24/7", start=first_day, implied=False)
    return [replace(bar, delay=DELAY_SECONDS, finished=False) for bar in market.batch.to_events()[:-1]]
