# Prometheus rules for cloudcore, and for edgecore where it is scraped. docs/reference/metrics.md explains the metrics.
groups:
  - name: kubetether
    rules:
      # A replica keeps its shards without the broker, so this alerts for each replica.
      - alert: KubetetherBrokerUnreachable
        expr: kubetether_broker_connected == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not connected to the broker. Its log names the cause."
      - alert: KubetetherBrokerFlapping
        expr: increase(kubetether_broker_failures_total{cause="lost"}[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing the broker. Another client may be using its client ID."
      - alert: KubetetherSessionsHalved
        expr: >-
          sum by (namespace, job) (kubetether_sessions)
          < sum by (namespace, job) (kubetether_sessions offset 1h) / 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Fewer than half as many nodes are connected as an hour ago. See `cloudcore status`.
      - alert: KubetetherDeliverySlow
        expr: >-
          histogram_quantile(0.9,
            sum by (namespace, job, le) (rate(kubetether_delivery_lag_seconds_bucket[10m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One delivery in ten takes more than a minute to reach a node's disk.
      - alert: KubetetherReceiptsBehind
        expr: min_over_time(kubetether_receipt_backlog[30m]) > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Receipts are written more slowly than they change. Turn them off in the largest policies.
      # 404, 409 and 410 are part of normal work.
      - alert: KubetetherApiErrors
        expr: sum by (namespace, job, status) (rate(kubetether_api_errors_total{status=~"0|401|403|429|5.."}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: API calls keep failing with status {{ $labels.status }}, where 0 is no answer.
      - alert: KubetetherFramesDropped
        expr: sum by (namespace, job, cause) (rate(kubetether_dropped_frames_total{cause!="repeated"}[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Frames keep being dropped as {{ $labels.cause }}. Check who may publish on the broker.
      - alert: KubetetherJobFailed
        expr: sum by (namespace, job, kind) (increase(kubetether_jobs_total{outcome!="succeeded"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: A job of kind {{ $labels.kind }} did not succeed. Its status names the cause.
      - alert: KubetetherBudgetExhausted
        expr: sum by (namespace, job, reason) (kubetether_budget_exhausted_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nodes that wait for their byte budget ({{ $labels.reason }}): {{ $value }}. See `cloudcore status`."
      - alert: KubetetherStoreFailing
        expr: kubetether_store_failing == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its store, and accepts no changes. Check its disk."
