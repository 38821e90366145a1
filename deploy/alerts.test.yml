rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: redonce_failures{job="shop", db_client_connection_pool_name="stock", outcome="unknown"}
        values: 0x10 1x10
      - series: redonce_failures{job="shop", db_client_connection_pool_name="stock", outcome="not_executed"}
        values: 0+5x20
    alert_rule_test:
      - { eval_time: 9m, alertname: RedonceUnknownOutcomes, exp_alerts: [] }
      - eval_time: 12m
        alertname: RedonceUnknownOutcomes
        exp_alerts:
          - exp_labels: { severity: page, job: shop, db_client_connection_pool_name: stock }
            exp_annotations:
              summary: Writes ended as Unknown. They may or may not have run.
