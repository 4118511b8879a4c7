"""Runs the stages on Kafka partitions."""
