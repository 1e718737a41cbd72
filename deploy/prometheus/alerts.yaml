groups:
  - name: toolmesh-services
    rules:
      - alert: ToolmeshServiceDown
        expr: |
          max by (namespace, job) (up{job=~"toolmesh-(registry|invoker|bridge)"}) == 0
          or absent(up{job="toolmesh-registry"})
          or absent(up{job="toolmesh-invoker"})
          or absent(up{job="toolmesh-bridge"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} responds to scrapes.
          runbook: docs/runbook.md#toolmeshservicedown
      - alert: ToolmeshDependencyDown
        expr: min by (namespace, component, dependency) (toolmesh_dependency_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.component }} cannot reach its {{ $labels.dependency }}.
          runbook: docs/runbook.md#toolmeshdependencydown
      - alert: ToolmeshDatabaseReplaced
        expr: max by (namespace) (toolmesh_config_held) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The registry's database is empty or older than the services' cached config.
          runbook: docs/runbook.md#toolmeshdatabasereplaced
      - alert: ToolmeshIdempotencyUnavailable
        expr: max by (namespace) (toolmesh_idempotency_unavailable) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: An invoker rejects calls that have an idempotency key.
          runbook: docs/runbook.md#toolmeshidempotencyunavailable
      - alert: ToolmeshConfigBehind
        expr: |
          toolmesh_config_revision < on (namespace) group_left ()
          max by (namespace) (toolmesh_config_revision{component="registry"} offset 1m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves a stale config, which may accept revoked API keys."
          runbook: docs/runbook.md#toolmeshconfigbehind
      - alert: ToolmeshConfigProblems
        expr: max by (namespace) (toolmesh_config_problems) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Some tools cannot be discovered or exposed.
          runbook: docs/runbook.md#toolmeshconfigproblems
      - alert: ToolmeshLogLinesDropped
        expr: increase(toolmesh_log_lines_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dropped log and audit lines."
          runbook: docs/runbook.md#toolmeshloglinesdropped

  - name: toolmesh-upstreams
    rules:
      - alert: ToolmeshUpstreamDown
        # Down in half of one invoker's scrapes, unless another invoker's requests to it succeed.
        # `cause` is not a label of the alert, since a change of cause would restart it.
        expr: |
          max by (namespace, upstream) (
            sum without (health, cause) (
              count_over_time(toolmesh_upstream_health{health="down", cause!="offline"}[1m])
            )
            / ignoring (upstream) group_left () count_over_time(toolmesh_tools[1m])
          ) >= 0.5
          unless on (namespace, upstream) (
            rate(toolmesh_attempts_total{upstream!="other", result="ok"}[2m]) > 0
            unless ignoring (health, cause, result)
            count_over_time(toolmesh_upstream_health{health="down"}[2m])
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: &health_summary >-
            {{ $labels.upstream }} is
            {{ range $i, $sample := printf
            "group by (health, cause) (last_over_time(toolmesh_upstream_health{namespace=%q, upstream=%q, health!='up'}[2m]))"
            $labels.namespace $labels.upstream | query | sortByLabel "cause" }}
            {{- if $i }}, {{ end }}{{ $sample.Labels.health }} ({{ $sample.Labels.cause }})
            {{- else }}unhealthy{{ end }}.
          runbook: docs/runbook.md#toolmeshupstreamdown
      - alert: ToolmeshUpstreamDegraded
        expr: |
          group by (namespace, upstream) (last_over_time(toolmesh_upstream_health{
            health=~"degraded|down", cause!~"offline|config_error"
          }[1m]))
          unless on (namespace, upstream) ALERTS{alertname="ToolmeshUpstreamDown", alertstate="firing"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: *health_summary
          runbook: docs/runbook.md#toolmeshupstreamdegraded
      - alert: ToolmeshReplicaEjected
        # Only calls end an ejection, so it persists on an upstream with no traffic.
        expr: |
          max by (namespace, upstream) (max_over_time(toolmesh_ejected_tools[2m])) > 0
          and sum by (namespace, upstream) (rate(toolmesh_calls_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A replica of {{ $labels.upstream }} is ejected, because it fails more calls than the others.
          runbook: docs/runbook.md#toolmeshreplicaejected
      - alert: ToolmeshCallsFailing
        # A lower threshold than for `down`, so it excludes tool errors, such as "not found".
        expr: |
          sum by (namespace, upstream) (rate(toolmesh_calls_total{
            outcome=~"unavailable|circuit_open|deadline_exceeded|overloaded|outcome_unknown"
          }[5m]))
          / sum by (namespace, upstream) (rate(toolmesh_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.upstream }} fail."
          runbook: docs/runbook.md#toolmeshcallsfailing
      - alert: ToolmeshRetryBudgetSpent
        # Only calls refill the budget, so it stays low on an upstream with no traffic.
        expr: |
          avg by (namespace, upstream) (
            avg_over_time(toolmesh_retry_budget[5m])
            and rate(toolmesh_upstream_failures_total[5m]) > 0
          ) < 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Failed calls to {{ $labels.upstream }} exceed its retry budget.
          runbook: docs/runbook.md#toolmeshretrybudgetspent
      - alert: ToolmeshCallsQueueing
        expr: sum by (namespace, upstream) (toolmesh_queued) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.upstream }} are queued at the concurrency limit.
          runbook: docs/runbook.md#toolmeshcallsqueueing
      - alert: ToolmeshRateLimited
        expr: |
          sum by (namespace, upstream) (rate(toolmesh_calls_total{outcome="rate_limited"}[5m]))
          / sum by (namespace, upstream) (rate(toolmesh_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rate limits reject calls to {{ $labels.upstream }}.
          runbook: docs/runbook.md#toolmeshratelimited
      - alert: ToolmeshServingStale
        expr: |
          sum by (namespace, upstream) (rate(toolmesh_cache_results_total{result="stale"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Callers of {{ $labels.upstream }} receive stale cached results.
          runbook: docs/runbook.md#toolmeshservingstale
