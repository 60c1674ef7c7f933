"""A compaction on a worker: one attempt at a job, and the pipeline that builds its version."""
