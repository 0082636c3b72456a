# promtool test rules deploy/alerts-test.yaml
rule_files: [alerts.yaml]
tests:
  - name: one replica without the broker is a fault
    interval: 1m
    input_series:
      - {series: 'kubetether_broker_connected{job="cloudcore", instance="one"}', values: 1x10 0x10}
      - {series: 'kubetether_broker_connected{job="cloudcore", instance="other"}', values: 1x21}
    alert_rule_test:
      - {eval_time: 14m, alertname: KubetetherBrokerUnreachable, exp_alerts: []}
      - eval_time: 17m
        alertname: KubetetherBrokerUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, job: cloudcore, instance: one}
            exp_annotations:
              summary: one is not connected to the broker. Its log names the cause.
  - name: conflicts are normal, and a lasting 403 is not
    interval: 1m
    input_series:
      - {series: 'kubetether_api_errors_total{job="cloudcore", status="409"}', values: 0+60x30}
      - {series: 'kubetether_api_errors_total{job="cloudcore", status="403"}', values: 0+2x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: KubetetherApiErrors
        exp_alerts:
          - exp_labels: {severity: warning, job: cloudcore, status: "403"}
            exp_annotations:
              summary: API calls keep failing with status 403, where 0 is no answer.
  - name: nodes that wait for their budgets are summed over the replicas
    interval: 1m
    input_series:
      - {series: 'kubetether_budget_exhausted_nodes{job="cloudcore", instance="one", reason="BudgetUsed"}', values: 0x5 1x10}
      - {series: 'kubetether_budget_exhausted_nodes{job="cloudcore", instance="other", reason="BudgetUsed"}', values: 0x5 2x10}
      - {series: 'kubetether_budget_exhausted_nodes{job="cloudcore", instance="one", reason="InvalidBudget"}', values: 0x16}
    alert_rule_test:
      - {eval_time: 8m, alertname: KubetetherBudgetExhausted, exp_alerts: []}
      - eval_time: 12m
        alertname: KubetetherBudgetExhausted
        exp_alerts:
          - exp_labels: {severity: warning, job: cloudcore, reason: BudgetUsed}
            exp_annotations:
              summary: "Nodes that wait for their byte budget (BudgetUsed): 3. See `cloudcore status`."
