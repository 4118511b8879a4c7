"""CSV, PNG, Parquet and HTML reports."""
