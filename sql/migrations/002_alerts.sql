-- Removing a silence ends it early, so the incidents that it covered stay marked.
CREATE TABLE IF NOT EXISTS stored_silences (
    id String,
    job Nullable(String),
    node Nullable(String),
    starts_at DateTime64(6, 'UTC'),
    ends_at DateTime64(6, 'UTC'),
    comment String,
    version Int64
)
ENGINE = ReplacingMergeTree(version)
ORDER BY id
SETTINGS {table_settings};

CREATE VIEW IF NOT EXISTS silences AS
SELECT id, job, node, starts_at, ends_at, comment FROM stored_silences FINAL;

-- What each receiver is owed and what it was told, so that a restart neither loses nor repeats an alert.
CREATE TABLE IF NOT EXISTS stored_deliveries (
    receiver LowCardinality(String),
    id String,
    state LowCardinality(String),
    alert String,
    version Int64,
    stored_at DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
ORDER BY (receiver, id)
TTL stored_at + toIntervalDay(365)
SETTINGS {table_settings};
