# No GPU and no Triton: what `remory proxy` runs for a model that takes no soft tokens. Memories are text only.
# Add your Redis and S3, gateway.upstream and worker.summary. Set model.actor if the model's tokenizer is published.
withoutEngine: true

worker:
  settings:
    REMORY_SUMMARY_THINKING: false
    # An agent may be waiting, so rules write the summary when the server is slow, failing or refusing.
    REMORY_SUMMARY_FALLBACK_ON_ERROR: true
    REMORY_SUMMARY_TIMEOUT_S: 150

gateway:
  settings:
    REMORY_PROXY_FIND_SESSIONS: true
    REMORY_PROXY_RECALL_ROUNDS: 4
