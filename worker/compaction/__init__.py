"""A compaction on a worker: an attempt at a job, and the pipeline that builds its version."""
