# Only metrics.jsonl.
{}
