"""Looking into records, and the `--where` language that `ingest` and `pack` share."""
