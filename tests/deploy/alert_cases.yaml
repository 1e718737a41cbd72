# For `promtool test rules`.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - name: A service with one replica left is up; one with none is down
    interval: 1m
    input_series:
      - series: up{job="toolmesh-registry", instance="a"}
        values: 0x30
      - series: up{job="toolmesh-registry", instance="b"}
        values: 1x30
      - series: up{job="toolmesh-invoker"}
        values: 1x5 0x25
    promql_expr_test:
      - expr: &ServiceDown |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshServiceDown", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: *ServiceDown
        eval_time: 10m
        exp_samples:
          - {labels: '{job="toolmesh-bridge", severity="critical"}', value: 1}
          - {labels: '{job="toolmesh-invoker", severity="critical"}', value: 1}

  - name: A dependency's short restart raises no alert
    interval: 1m
    input_series:
      - series: toolmesh_dependency_up{component="invoker", dependency="redis"}
        values: 1 0 1 1 1 0x25
      - series: toolmesh_dependency_up{component="bridge", dependency="registry"}
        values: 1x30
    promql_expr_test:
      - expr: &DependencyDown |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshDependencyDown", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: *DependencyDown
        eval_time: 10m
        exp_samples:
          - {labels: '{component="invoker", dependency="redis", severity="warning"}', value: 1}

  - name: One replica with a cached config raises an alert, until the database is accepted
    interval: 1m
    input_series:
      - series: toolmesh_config_held{component="invoker"}
        values: 0 0 1x10 0x10
      - series: toolmesh_config_held{component="registry"}
        values: 0x30
    promql_expr_test:
      - expr: &DatabaseReplaced |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshDatabaseReplaced", alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: *DatabaseReplaced
        eval_time: 4m
        exp_samples:
          - {labels: '{severity="critical"}', value: 1}
      - expr: *DatabaseReplaced
        eval_time: 15m
        exp_samples: []

  - name: Restoring lost idempotency records raises no alert; a second store does
    interval: 1m
    input_series:
      - series: toolmesh_idempotency_unavailable{component="invoker", instance="a"}
        values: 0x30
      - series: toolmesh_idempotency_unavailable{component="invoker", instance="b"}
        values: 0 1 0 0 0 1x25
    promql_expr_test:
      - expr: &IdempotencyUnavailable |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshIdempotencyUnavailable", alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: *IdempotencyUnavailable
        eval_time: 10m
        exp_samples:
          - {labels: '{severity="warning"}', value: 1}

  - name: A replica that watches a changing config is not stale
    interval: 1m
    input_series:
      - series: toolmesh_config_revision{component="registry"}
        values: 10+5x30
      - series: toolmesh_config_revision{component="bridge"}
        values: 9+5x30
      - series: toolmesh_config_revision{component="invoker"}
        values: 10x30
    promql_expr_test:
      - expr: &ConfigBehind |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshConfigBehind", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: *ConfigBehind
        eval_time: 10m
        exp_samples:
          - {labels: '{component="invoker", severity="warning"}', value: 1}

  - name: Persistent config errors
    interval: 1m
    input_series:
      - series: toolmesh_config_problems
        values: 0 2x40
    promql_expr_test:
      - expr: &ConfigProblems |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshConfigProblems", alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: *ConfigProblems
        eval_time: 35m
        exp_samples:
          - {labels: '{severity="info"}', value: 1}

  - name: Dropped lines
    interval: 1m
    input_series:
      - series: toolmesh_log_lines_dropped_total{instance="a"}
        values: 0x5 7x30
    promql_expr_test:
      - expr: &LogLinesDropped |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshLogLinesDropped", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: *LogLinesDropped
        eval_time: 8m
        exp_samples:
          - {labels: '{instance="a", severity="warning"}', value: 1}
      - expr: *LogLinesDropped
        eval_time: 25m
        exp_samples: []

  - name: An upstream is down for any cause, but not briefly, offline, or for one invoker's callers
    interval: 15s
    input_series:
      - series: toolmesh_tools{instance="a"}
        values: 9x60
      - series: toolmesh_tools{instance="b"}
        values: 9x60
      - series: toolmesh_upstream_health{instance="a", upstream="expired", health="up"}
        values: 1x3 stale _x34 1x20
      - series: toolmesh_upstream_health{instance="a", upstream="expired", health="down", cause="unauthorized"}
        values: _x4 1x34 stale
      - series: toolmesh_attempts_total{instance="a", upstream="expired", result="ok"}
        values: 0+5x3 15x35 20+5x20
      - series: toolmesh_upstream_health{instance="b", upstream="expired", health="up"}
        values: 1x60
      - series: toolmesh_attempts_total{instance="b", upstream="expired", result="ok"}
        values: 7x60
      - series: toolmesh_upstream_health{instance="a", upstream="flapping", health="down", cause="timeout"}
        values: 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _
      - series: toolmesh_upstream_health{instance="a", upstream="flapping", health="down", cause="server_error"}
        values: _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale
      - series: toolmesh_attempts_total{instance="a", upstream="flapping", result="ok"}
        values: 0+5x60
      - series: toolmesh_upstream_health{instance="a", upstream="restarted", health="down", cause="unreachable"}
        values: _x12 1x3 stale
      - series: toolmesh_upstream_health{instance="a", upstream="laptop", health="down", cause="offline"}
        values: 1x60
      - series: toolmesh_upstream_health{instance="a", upstream="pinned", health="down", cause="tool_error"}
        values: 1x60
      - series: toolmesh_upstream_health{instance="b", upstream="pinned", health="up"}
        values: 1x60
      - series: toolmesh_attempts_total{instance="b", upstream="pinned", result="ok"}
        values: 0+5x60
      - series: toolmesh_upstream_health{instance="a", upstream="halved", health="degraded", cause="unreachable"}
        values: 1x60
    promql_expr_test:
      - expr: &UpstreamDown |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshUpstreamDown", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: *UpstreamDown
        eval_time: 5m
        exp_samples:
          - {labels: '{upstream="expired", severity="critical"}', value: 1}
          - {labels: '{upstream="flapping", severity="critical"}', value: 1}
      - expr: *UpstreamDown
        eval_time: 12m
        exp_samples: []
    alert_rule_test:
      - alertname: ToolmeshUpstreamDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {upstream: expired, severity: critical}
            exp_annotations:
              summary: expired is down (unauthorized).
              runbook: docs/runbook.md#toolmeshupstreamdown
          - exp_labels: {upstream: flapping, severity: critical}
            exp_annotations:
              summary: flapping is down (server_error), down (timeout).
              runbook: docs/runbook.md#toolmeshupstreamdown

  - name: A degraded upstream raises a warning, and one that is down raises only its own alert
    interval: 15s
    input_series:
      - series: toolmesh_tools{instance="a"}
        values: 9x90
      - series: toolmesh_upstream_health{instance="a", upstream="halved", health="degraded", cause="unreachable"}
        values: 1x90
      - series: toolmesh_upstream_health{instance="a", upstream="dead", health="down", cause="unreachable"}
        values: 1x90
      - series: toolmesh_upstream_health{instance="a", upstream="mistyped", health="degraded", cause="config_error"}
        values: 1x90
    promql_expr_test:
      - expr: &UpstreamDegraded |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshUpstreamDegraded", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: *UpstreamDegraded
        eval_time: 20m
        exp_samples:
          - {labels: '{upstream="halved", severity="warning"}', value: 1}

  - name: A replica that stays ejected, and not one that recovers
    interval: 1m
    input_series:
      - series: toolmesh_ejected_tools{upstream="broken"}
        values: 1x8 0 1x20
      - series: toolmesh_ejected_tools{upstream="repaired"}
        values: 1x5 0x25
      - series: toolmesh_ejected_tools{upstream="unused"}
        values: 1x30
      - series: toolmesh_calls_total{upstream="broken"}
        values: 0+9x30
      - series: toolmesh_calls_total{upstream="repaired"}
        values: 0+9x30
      - series: toolmesh_calls_total{upstream="unused"}
        values: 9x30
    promql_expr_test:
      - expr: &ReplicaEjected |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshReplicaEjected", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: *ReplicaEjected
        eval_time: 20m
        exp_samples:
          - {labels: '{upstream="broken", severity="warning"}', value: 1}

  - name: Failures count, and a tool's own errors do not
    interval: 1m
    input_series:
      - series: toolmesh_calls_total{upstream="failing", outcome="ok"}
        values: 0+90x30
      - series: toolmesh_calls_total{upstream="failing", outcome="unavailable"}
        values: 0+10x30
      - series: toolmesh_calls_total{upstream="strict", outcome="tool_error"}
        values: 0+90x30
      - series: toolmesh_calls_total{upstream="strict", outcome="unavailable"}
        values: 0+1x30
    promql_expr_test:
      - expr: &CallsFailing |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshCallsFailing", alertstate="firing"})
        eval_time: 8m
        exp_samples: []
      - expr: *CallsFailing
        eval_time: 15m
        exp_samples:
          - {labels: '{upstream="failing", severity="warning"}', value: 1}

  - name: An exhausted retry budget
    interval: 1m
    input_series:
      - series: toolmesh_retry_budget{upstream="spent"}
        values: 20 0.5x30
      - series: toolmesh_retry_budget{upstream="used"}
        values: 20 0 12x30
      - series: toolmesh_retry_budget{upstream="unused"}
        values: 20 0x30
      - series: toolmesh_upstream_failures_total{upstream="spent"}
        values: 0+9x30
      - series: toolmesh_upstream_failures_total{upstream="used"}
        values: 0+9x30
      - series: toolmesh_upstream_failures_total{upstream="unused"}
        values: 0 9x30
    promql_expr_test:
      - expr: &RetryBudgetSpent |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshRetryBudgetSpent", alertstate="firing"})
        eval_time: 6m
        exp_samples: []
      - expr: *RetryBudgetSpent
        eval_time: 15m
        exp_samples:
          - {labels: '{upstream="spent", severity="warning"}', value: 1}

  - name: A persistent queue, and not a burst
    interval: 1m
    input_series:
      - series: toolmesh_queued{upstream="slow"}
        values: 40x30
      - series: toolmesh_queued{upstream="bursty"}
        values: 900x5 0x25
    promql_expr_test:
      - expr: &CallsQueueing |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshCallsQueueing", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: *CallsQueueing
        eval_time: 12m
        exp_samples:
          - {labels: '{upstream="slow", severity="warning"}', value: 1}

  - name: Rejections by a rate limit
    interval: 1m
    input_series:
      - series: toolmesh_calls_total{upstream="tight", outcome="ok"}
        values: 0+80x30
      - series: toolmesh_calls_total{upstream="tight", outcome="rate_limited"}
        values: 0+20x30
      - series: toolmesh_calls_total{upstream="roomy", outcome="ok"}
        values: 0+99x30
      - series: toolmesh_calls_total{upstream="roomy", outcome="rate_limited"}
        values: 0+1x30
    promql_expr_test:
      - expr: &RateLimited |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshRateLimited", alertstate="firing"})
        eval_time: 8m
        exp_samples: []
      - expr: *RateLimited
        eval_time: 15m
        exp_samples:
          - {labels: '{upstream="tight", severity="warning"}', value: 1}

  - name: Persistent stale results
    interval: 1m
    input_series:
      - series: toolmesh_cache_results_total{upstream="gone", result="stale"}
        values: 0+3x30
      - series: toolmesh_cache_results_total{upstream="fine", result="hit"}
        values: 0+3x30
    promql_expr_test:
      - expr: &ServingStale |
          sum without (alertname, alertstate)
          (ALERTS{alertname="ToolmeshServingStale", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: *ServingStale
        eval_time: 20m
        exp_samples:
          - {labels: '{upstream="gone", severity="warning"}', value: 1}
