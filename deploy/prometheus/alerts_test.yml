# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a stale feed alerts in trading hours only
    interval: 1m
    input_series:
      - {series: 'volstream_symbols{job="w",status="ok",freshness="stale"}', values: 0x9 3x9 0x20}
      - {series: 'volstream_symbols{job="w",status="ok",freshness="stale_market_closed"}', values: 0x19 3x20}
      - {series: 'volstream_symbols{job="w",status="ok",freshness="dormant"}', values: 1x40}
    alert_rule_test:
      - {alertname: VolstreamFeedStale, eval_time: 11m}
      - alertname: VolstreamFeedStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: w, severity: critical}
            exp_annotations: {summary: 3 symbols have no current forecast although their market is open}
      - {alertname: VolstreamFeedStale, eval_time: 30m}

  - name: the loss of the last worker alerts
    interval: 1m
    input_series:
      - {series: 'volstream_events_used_total{job="volstream-workers",instance="a"}', values: 0x9 stale}
      - {series: 'up{job="volstream-workers",instance="a"}', values: 1x9 0x10}
      - {series: 'up{job="other",instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: VolstreamNoWorker, eval_time: 9m}
      - {alertname: VolstreamDown, eval_time: 9m}
      - alertname: VolstreamNoWorker
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Prometheus cannot scrape any worker}
      - alertname: VolstreamDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: volstream-workers, instance: a, severity: warning}
            exp_annotations: {summary: a cannot be scraped by Prometheus}

  - name: an outage alerts and a brief one does not
    interval: 1m
    input_series:
      - {series: 'volstream_ready{instance="a"}', values: 1 0 1 1 0x5}
    alert_rule_test:
      - {alertname: VolstreamNotReady, eval_time: 1m}
      - alertname: VolstreamNotReady
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: a is not ready; its /readyz lists the unavailable dependencies}

  - name: sustained lag alerts and the burst at the end of a bar does not
    interval: 1m
    input_series:
      - {series: 'volstream_lag_records{job="w",instance="a",partition="0"}', values: 0 9000 0 0 0 0 9000 0}
      - {series: 'volstream_lag_records{job="w",instance="a",partition="1"}', values: 0+6000x7}
    alert_rule_test:
      - alertname: VolstreamLagHigh
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: w, partition: "1", severity: warning}
            exp_annotations: {summary: Partition 1 is 36000 records behind}

  - name: a stalled worker alerts and a busy or idle one does not
    interval: 1m
    input_series:
      - {series: 'volstream_lag_records{job="w",instance="stalled",partition="0"}', values: 4x10}
      - {series: 'volstream_events_used_total{job="w",instance="stalled"}', values: 7x10}
      - {series: 'volstream_lag_records{job="w",instance="busy",partition="1"}', values: 4x10}
      - {series: 'volstream_events_used_total{job="w",instance="busy"}', values: 0+9x10}
      - {series: 'volstream_lag_records{job="w",instance="dropping",partition="2"}', values: 4x10}
      - {series: 'volstream_events_dropped_total{job="w",instance="dropping",cause="late"}', values: 0+9x10}
      - {series: 'volstream_lag_records{job="w",instance="idle",partition="3"}', values: 0x10}
      - {series: 'volstream_lag_records{job="b",instance="books",partition="0"}', values: 4x10}
      - {series: 'volstream_book_records_total{job="b",instance="books"}', values: 0x3 9x4 18x1}
    alert_rule_test:
      - alertname: VolstreamWorkerStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: w, instance: stalled, severity: critical}
            exp_annotations: {summary: stalled has consumer lag and is processing no records}

  - name: one dead letter or failed save alerts for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'volstream_dead_letters_total{instance="a"}', values: 0x4 1x30}
      - {series: 'volstream_failed_saves_total{instance="a"}', values: 0x4 1x30}
    alert_rule_test:
      - {alertname: VolstreamDeadLetters, eval_time: 4m}
      - {alertname: VolstreamSavesFailing, eval_time: 4m}
      - alertname: VolstreamDeadLetters
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: a sent records to the dead-letter topic}
      - alertname: VolstreamSavesFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: a could not save model state}
      - {alertname: VolstreamDeadLetters, eval_time: 25m}
      - {alertname: VolstreamSavesFailing, eval_time: 25m}

  - name: a vendor that always fails alerts and one that sometimes fails does not
    interval: 1m
    input_series:
      - {series: 'volstream_producer_polls_total{source="yahoo",outcome="failed"}', values: 0+1x20}
      - {series: 'volstream_producer_polls_total{source="yahoo",outcome="ok"}', values: 5x20}
      - {series: 'volstream_producer_polls_total{source="orats",outcome="failed"}', values: 0+1x20}
      - {series: 'volstream_producer_polls_total{source="orats",outcome="ok"}', values: 0+1x20}
    alert_rule_test:
      - alertname: VolstreamVendorFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {source: yahoo, outcome: failed, severity: warning}
            exp_annotations: {summary: Every recent poll of yahoo failed}

  - name: a spike alerts while its market trades
    interval: 1m
    input_series:
      - {series: 'volstream_volatility_percentile{symbol="SPX",horizon="1d"}', values: 0.9x4 0.996x60}
      - {series: 'volstream_valid_until_timestamp_seconds{symbol="SPX"}', values: 600x9 60000x55}
    alert_rule_test:
      - {alertname: VolstreamVolatilitySpike, eval_time: 4m}
      - alertname: VolstreamVolatilitySpike
        eval_time: 5m
        exp_alerts:
          - exp_labels: {symbol: SPX, horizon: 1d, severity: info}
            exp_annotations: {summary: "SPX: 1d volatility is above 99.6% of its last year"}
      - {alertname: VolstreamVolatilitySpike, eval_time: 45m}

  - name: drift and resets
    interval: 1m
    input_series:
      - {series: 'volstream_model_drifts_total{job="w",model="rbf"}', values: 0x4 1x80}
      - {series: 'volstream_model_drifts_total{job="w",model="har"}', values: 0x85}
      - {series: 'volstream_model_resets_total{job="w"}', values: 0x4 1x80}
    alert_rule_test:
      - alertname: VolstreamModelDrift
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: w, model: rbf, severity: info}
            exp_annotations: {summary: The loss of rbf has drifted upwards; the worker's log names the symbol}
      - alertname: VolstreamModelReset
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: w, severity: warning}
            exp_annotations: {summary: A model diverged and was reset; the worker's log names the symbol}
      - {alertname: VolstreamModelDrift, eval_time: 70m}
      - {alertname: VolstreamModelReset, eval_time: 70m}

  - name: a partition with no owner alerts, and a rebalance does not
    interval: 1m
    input_series:
      - {series: 'volstream_partitions{job="w",instance="a"}', values: 2x30}
      - {series: 'volstream_lag_records{job="w",instance="a",partition="0"}', values: 0x19 stale}
      - {series: 'volstream_lag_records{job="w",instance="b",partition="1"}', values: 0 0 stale 0x6 stale}
    alert_rule_test:
      - {alertname: VolstreamPartitionUnowned, eval_time: 2m}
      - {alertname: VolstreamPartitionUnowned, eval_time: 9m}
      - alertname: VolstreamPartitionUnowned
        eval_time: 14m
        exp_alerts:
          - exp_labels: {job: w, severity: critical}
            exp_annotations: {summary: "1 partitions of w have no owner, so their records are not processed"}
      - alertname: VolstreamPartitionUnowned
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: w, severity: critical}
            exp_annotations: {summary: "2 partitions of w have no owner, so their records are not processed"}

  - name: dropped ticks and a wrong calendar
    interval: 1m
    input_series:
      - {series: 'volstream_symbols_dropping{job="w"}', values: 0 2 2 0 3x20}
      - {series: 'volstream_symbols_wrong_calendar{job="w"}', values: 0x4 3x20}
    alert_rule_test:
      - {alertname: VolstreamTicksDropped, eval_time: 12m}
      - {alertname: VolstreamWrongCalendar, eval_time: 4m}
      - alertname: VolstreamTicksDropped
        eval_time: 14m
        exp_alerts:
          - exp_labels: {job: w, severity: warning}
            exp_annotations: {summary: Most ticks of 3 symbols are dropped; the worker's log names them}
      - alertname: VolstreamWrongCalendar
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: w, severity: warning}
            exp_annotations: {summary: The ticks of 3 symbols do not match their calendar; the worker's log names them}

  - name: the schedule alerts 92 days before it ends
    interval: 1m
    input_series:
      - {series: 'volstream_announcements_end_timestamp_seconds{instance="a"}', values: 7949100x10}
    alert_rule_test:
      - {alertname: VolstreamScheduleRunningOut, eval_time: 5m}
      - alertname: VolstreamScheduleRunningOut
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The built-in announcements end within three months; upgrade volstream or add your own}

  - name: a bridge alerts on a sustained share of late records, and on one dead letter
    interval: 1m
    input_series:
      - {series: 'volstream_bridge_records_total{job="b",instance="a",outcome="used"}', values: 0+95x40}
      - {series: 'volstream_bridge_records_total{job="b",instance="a",outcome="late"}', values: 0+5x40}
      - {series: 'volstream_bridge_records_total{job="b",instance="a",outcome="dead_letter"}', values: 0x4 1x40}
      - {series: 'volstream_bridge_records_total{job="c",instance="c",outcome="used"}', values: 0+999x40}
      - {series: 'volstream_bridge_records_total{job="c",instance="c",outcome="late"}', values: 0+1x40}
    alert_rule_test:
      - {alertname: VolstreamBridgeLate, eval_time: 10m}
      - {alertname: VolstreamBridgeDeadLetters, eval_time: 4m}
      - alertname: VolstreamBridgeLate
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: b, severity: warning}
            exp_annotations: {summary: 5% of the feed's records arrive too late for their bar}
      - alertname: VolstreamBridgeDeadLetters
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: b, instance: a, outcome: dead_letter, severity: warning}
            exp_annotations: {summary: a sent some of the feed's records to the dead-letter topic}

  - name: a book over its limit alerts, and one under it or with none does not
    interval: 1m
    input_series:
      - {series: 'volstream_book_value_at_risk{book="macro"}', values: 90x4 120x20}
      - {series: 'volstream_book_valid_until_timestamp_seconds{book="macro"}', values: 600x25}
      - {series: 'volstream_book_limit{book="macro"}', values: 100x25}
      - {series: 'volstream_book_value_at_risk{book="free"}', values: 500x25}
      - {series: 'volstream_books{job="b",status="degraded"}', values: 0x4 2x20}
      - {series: 'volstream_books{job="b",status="ok"}', values: 5x25}
    alert_rule_test:
      - {alertname: VolstreamBookOverLimit, eval_time: 4m}
      - {alertname: VolstreamBookOverLimit, eval_time: 11m}
      - {alertname: VolstreamBookStale, eval_time: 12m}
      - alertname: VolstreamBookStale
        eval_time: 13m
        exp_alerts:
          - exp_labels: {book: macro, severity: critical}
            exp_annotations: {summary: macro has no current record}
      - {alertname: VolstreamBookDegraded, eval_time: 19m}
      - alertname: VolstreamBookOverLimit
        eval_time: 5m
        exp_alerts:
          - exp_labels: {book: macro, severity: critical}
            exp_annotations: {summary: "macro: value at risk is 120% of its limit"}
      - alertname: VolstreamBookDegraded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: b, severity: warning}
            exp_annotations: {summary: "2 books have an unknown, stale or degraded constituent"}

  - name: a refused books file alerts until it is corrected
    interval: 1m
    input_series:
      - {series: 'volstream_books_file_refused{job="b",instance="b1"}', values: 0 1 0}
    alert_rule_test:
      - alertname: VolstreamBooksFileRefused
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: b, instance: b1, severity: critical}
            exp_annotations: {summary: "b1 refused its books file, and uses the earlier positions"}
      - {alertname: VolstreamBooksFileRefused, eval_time: 2m}

  - name: a large move alerts while its record is current
    interval: 1m
    input_series:
      - {series: 'volstream_variance_today{symbol="SPX",kind="realized_total"}', values: 0.0004x4 0.0016x20}
      - {series: 'volstream_variance_today{symbol="SPX",kind="expected_total"}', values: 0.0001x25}
      - {series: 'volstream_valid_until_timestamp_seconds{symbol="SPX"}', values: 600x25}
    alert_rule_test:
      - {alertname: VolstreamLargeMove, eval_time: 4m}
      - alertname: VolstreamLargeMove
        eval_time: 5m
        exp_alerts:
          - exp_labels: {symbol: SPX, severity: info}
            exp_annotations: {summary: SPX has moved 4.0 times as much as expected today}
      - {alertname: VolstreamLargeMove, eval_time: 11m}
