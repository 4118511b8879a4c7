apiVersion: 1
providers:
  - name: laterank
    folder: laterank
    type: file
    options:
      path: /var/lib/grafana/dashboards
