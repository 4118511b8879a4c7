# Grafana fills in the variables from its environment. ClickHouse needs the grafana-clickhouse-datasource plugin.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: laterank-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 15s
  - name: ClickHouse
    uid: laterank-clickhouse
    type: grafana-clickhouse-datasource
    jsonData:
      host: clickhouse
      port: 8123
      protocol: http
      username: $CLICKHOUSE_USER
      defaultDatabase: $CLICKHOUSE_DB
    secureJsonData:
      password: $CLICKHOUSE_PASSWORD
