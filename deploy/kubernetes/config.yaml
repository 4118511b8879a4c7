apiVersion: v1
kind: ConfigMap
metadata:
  name: laterank
data:
  LATERANK_KAFKA: kafka.example.com:9093
  LATERANK_KAFKA_TLS: "true"
  LATERANK_KAFKA_SASL: SCRAM-SHA-512
  LATERANK_KAFKA_USER: laterank
  LATERANK_DB: https://clickhouse.example.com:8443/laterank
  LATERANK_DB_USER: laterank
  LATERANK_ALERTMANAGER: http://alertmanager.monitoring:9093
