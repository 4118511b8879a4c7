"""The ClickHouse store and alert delivery."""
