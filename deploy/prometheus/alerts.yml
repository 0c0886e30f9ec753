groups:
  - name: volstream-service
    rules:
      - alert: VolstreamFeedStale
        # Workers count a symbol as stale only while its own exchange is open.
        expr: sum by (job) (volstream_symbols{freshness="stale"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} symbols have no current forecast although their market is open"

      - alert: VolstreamNoWorker
        expr: absent(volstream_events_used_total)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape any worker

      - alert: VolstreamDown
        expr: up{job=~"volstream.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped by Prometheus"

      - alert: VolstreamNotReady
        expr: volstream_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready; its /readyz lists the unavailable dependencies"

      - alert: VolstreamPartitionUnowned
        # A process reports the lag of only the partitions that it owns.
        expr: |
          max by (job) (volstream_partitions)
          - (count by (job) (count by (job, partition) (volstream_lag_records)) or 0 * max by (job) (volstream_partitions))
          > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} partitions of {{ $labels.job }} have no owner, so their records are not processed"

      - alert: VolstreamLagHigh
        expr: max by (job, partition) (volstream_lag_records) > 5000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Partition {{ $labels.partition }} is {{ $value }} records behind"

      - alert: VolstreamWorkerStalled
        expr: |
          sum by (job, instance) (volstream_lag_records) > 0
          unless on (job, instance) rate(volstream_events_used_total[2m]) > 0
          unless on (job, instance) rate(volstream_events_dropped_total[2m]) > 0
          unless on (job, instance) rate(volstream_book_records_total[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has consumer lag and is processing no records"

      - alert: VolstreamDeadLetters
        expr: increase(volstream_dead_letters_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sent records to the dead-letter topic"

      - alert: VolstreamTicksDropped
        expr: sum by (job) (volstream_symbols_dropping) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most ticks of {{ $value }} symbols are dropped; the worker's log names them"

      - alert: VolstreamWrongCalendar
        expr: sum by (job) (volstream_symbols_wrong_calendar) > 0
        labels: {severity: warning}
        annotations:
          summary: "The ticks of {{ $value }} symbols do not match their calendar; the worker's log names them"

      - alert: VolstreamScheduleRunningOut
        # The longest forecast looks 63 trading days ahead.
        expr: min(volstream_announcements_end_timestamp_seconds) - time() < 92 * 86400
        labels: {severity: warning}
        annotations:
          summary: The built-in announcements end within three months; upgrade volstream or add your own

      - alert: VolstreamBridgeLate
        expr: |
          sum by (job) (rate(volstream_bridge_records_total{outcome="late"}[15m]))
          / sum by (job) (rate(volstream_bridge_records_total{outcome=~"used|late"}[15m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the feed's records arrive too late for their bar"

      - alert: VolstreamBridgeDeadLetters
        expr: increase(volstream_bridge_records_total{outcome="dead_letter"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sent some of the feed's records to the dead-letter topic"

      - alert: VolstreamSavesFailing
        expr: increase(volstream_failed_saves_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not save model state"

      - alert: VolstreamVendorFailing
        expr: |
          increase(volstream_producer_polls_total{outcome="failed"}[15m]) > 0
          unless ignoring (outcome) increase(volstream_producer_polls_total{outcome="ok"}[15m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Every recent poll of {{ $labels.source }} failed"

  - name: volstream-market
    rules:
      - alert: VolstreamVolatilitySpike
        # Requires the next bar to be due soon, so that the alert clears at the close and fires again on each volatile day.
        expr: |
          volstream_volatility_percentile{horizon="1d"} > 0.99
          and on (job, instance, symbol) volstream_valid_until_timestamp_seconds - time() > 0 < 1800
        keep_firing_for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.symbol }}: 1d volatility is above {{ $value | humanizePercentage }} of its last year"

      - alert: VolstreamLargeMove
        expr: |
          sqrt(volstream_variance_today{kind="realized_total"} / ignoring (kind) volstream_variance_today{kind="expected_total"}) > 2.5
          and on (job, instance, symbol) volstream_valid_until_timestamp_seconds > time()
        labels: {severity: info}
        annotations:
          summary: '{{ $labels.symbol }} has moved {{ $value | printf "%.1f" }} times as much as expected today'

      - alert: VolstreamBookOverLimit
        expr: |
          max by (book) (
            volstream_book_value_at_risk / volstream_book_limit
            and volstream_book_valid_until_timestamp_seconds > time()
          ) > 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.book }}: value at risk is {{ $value | humanizePercentage }} of its limit"

      - alert: VolstreamBookStale
        expr: max by (book) (volstream_book_valid_until_timestamp_seconds) < time()
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.book }} has no current record"

      - alert: VolstreamBooksFileRefused
        expr: volstream_books_file_refused > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refused its books file, and uses the earlier positions"

      - alert: VolstreamBookDegraded
        expr: sum by (job) (volstream_books{status="degraded"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} books have an unknown, stale or degraded constituent"

      - alert: VolstreamModelDrift
        expr: sum by (job, model) (increase(volstream_model_drifts_total[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: "The loss of {{ $labels.model }} has drifted upwards; the worker's log names the symbol"

      - alert: VolstreamModelReset
        expr: sum by (job) (increase(volstream_model_resets_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A model diverged and was reset; the worker's log names the symbol
