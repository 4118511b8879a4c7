# Alerts show in Alertmanager's own page. To be woken, give the receiver a pagerduty_configs,
# slack_configs or webhook_configs entry.
route:
  receiver: on-call
  group_by: [alertname, job]
  # An incident has already outlasted its own waiting time.
  group_wait: 5s
  group_interval: 1m
  repeat_interval: 4h

receivers:
  - name: on-call
