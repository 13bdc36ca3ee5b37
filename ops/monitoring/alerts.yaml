# Set the two limits on latency to your own targets.
groups:
  - name: shoal
    rules:
      - alert: ShoalUnreachable
        expr: up{job="shoal"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No gateway answers at {{ $labels.instance }}."}
      - alert: ShoalNoReplica
        expr: shoal_replicas{state="ready"} == 0 and ignoring (state) shoal_replicas_desired > 0
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model_name }} has no ready replica. Its calls fail after --hold-timeout."}
      - alert: ShoalCallsFail
        expr: |
          sum by (instance, model_name) (rate(shoal_calls_total{status=~"5..", status!="504"}[5m]))
            > 0.01 * sum by (instance, model_name) (rate(shoal_calls_total[5m]))
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of the calls to {{ $labels.model_name }} fail."}
      - alert: ShoalControllerAway
        expr: shoal_controller_up == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The controller does not answer, so nothing is scaled or replaced."}
      - alert: ShoalShortOfReplicas
        expr: shoal_replicas{state="ready"} < ignoring (state) shoal_replicas_desired
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} has too few replicas. `shoal status` says why."}
      - alert: ShoalShedsLoad
        expr: rate(shoal_requests_refused_total{reason=~"queue_full|queue_timeout"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} turns calls away: {{ $labels.reason }}."}
      - alert: ShoalSlowFirstToken
        expr: histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One in twenty calls to {{ $labels.model_name }} waits over 5 s for its first token."}
      - alert: ShoalSlowTokens
        expr: histogram_quantile(0.95, rate(vllm:inter_token_latency_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One in twenty tokens of {{ $labels.model_name }} takes over 0.25 s."}
      - alert: ShoalPreempts
        expr: |
          rate(vllm:num_preemptions_total[5m])
            > 0.1 * sum without (finished_reason) (rate(vllm:request_success_total[5m]))
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} is short of KV pages, and computes requests twice."}
      - alert: ShoalStoreDown
        expr: sum by (instance, model_name, tier) (shoal_kv_store_down) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Ranks of {{ $labels.model_name }} cannot reach the KV store {{ $labels.tier }}."}
      - alert: ShoalExpertsUneven
        expr: max by (instance, model_name) (shoal_expert_imbalance) > 1.5
        for: 30m
        labels: {severity: info}
        annotations: {summary: "The experts of {{ $labels.model_name }} are uneven. Raise --redundant-experts."}
