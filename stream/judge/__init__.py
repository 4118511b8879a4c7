"""The job-wide stage: scores, verdicts and incidents."""
