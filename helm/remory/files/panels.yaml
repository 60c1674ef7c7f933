# The dashboard's panels, two to a row. Each query is under its legend.
# A name in capitals stands for the labels that select those pods of the release.
- title: Jobs queued or running
  queries:
    "{{tenant}}": max by (tenant) (remory_tenant_queue_depth{QUEUE})
    all compactions: max(remory_queue_depth{QUEUE})
    research: max(remory_research_queue_depth{QUEUE})
- title: Age of the oldest job
  unit: s
  queries:
    age: max(remory_queue_oldest_age_seconds{QUEUE})
- title: Jobs ended
  unit: ops
  queries:
    "{{outcome}}": sum by (outcome) (rate(remory_jobs_total{QUEUE}[5m]))
- title: Time in each stage, 95th percentile
  unit: s
  queries:
    "{{stage}}": histogram_quantile(0.95, sum by (stage, le) (rate(remory_stage_seconds_bucket{QUEUE}[5m])))
- title: Recoveries
  unit: ops
  queries:
    retries: sum(rate(remory_retries_total{QUEUE}[5m]))
    put back by a sweep: sum(rate(remory_republished_jobs_total{QUEUE}[5m]))
    out of device memory: sum(rate(remory_engine_out_of_memory_total{TRITON}[5m]))
- title: Tokens in and out, a second
  queries:
    "{{kind}}": sum by (kind) (rate(remory_tokens_total{QUEUE}[5m]))
- title: Share of time that each engine is busy
  unit: percentunit
  queries:
    "{{pod}}": sum by (pod) (rate(remory_engine_busy_seconds_total{TRITON}[5m]))
- title: Engine calls
  queries:
    in flight: sum(remory_engine_calls_in_flight{TRITON})
    waiting, on average: sum(rate(remory_engine_queue_seconds_total{TRITON}[5m]))
- title: Tokens that the actor read, or was spared, a second
  queries:
    "{{kind}}": sum by (kind) (rate(remory_engine_tokens_total{TRITON}[5m]))
- title: Pods that answer
  queries:
    "{{job}}": sum by (job) (up{EVERY})
- title: Gateway requests
  unit: reqps
  queries:
    "{{status}}": sum by (status) (rate(remory_http_requests_total{GATEWAY}[5m]))
- title: Gateway time, 95th percentile
  unit: s
  queries:
    "{{route}}": histogram_quantile(0.95, sum by (route, le) (rate(remory_http_request_seconds_bucket{GATEWAY}[5m])))
