# Qwen3.8-27B with the authors' released checkpoint, on one GPU of 80 GB. Add your Redis and S3.
# Triton's sizes are worked out from the weights, which take about 58 GB in bfloat16. They have not been measured.
# Start the vLLM behind gateway.upstream with --enable-prompt-embeds, or it refuses soft tokens.
model:
  checkpoint: fudan-generative-ai/Qwen3.8-27B-REMORY-1.9B
  checkpointRevision: 5ada60e61d5425012b92a7c2b2796fc0b0f29241

triton:
  gpus: 1
  cache:
    # The actor stays across upgrades, so a new checkpoint downloads only its own 8 GB.
    persistent: true
    size: 150Gi
  settings:
    # Bounds the attention cache of each call. Longer histories are read in windows.
    REMORY_CONTEXT_LIMIT: 65536

worker:
  settings:
    # Qwen thinks by default, and can spend all the tokens of a summary or a memo on it.
    REMORY_SUMMARY_THINKING: false

gateway:
  settings:
    # Keeps 35 sessions' soft tokens ready to send, at 56 MB each. Any other session's are downloaded for each call.
    REMORY_PROXY_CACHE_BYTES: "2000000000"
  # Beside that cache, `make bench` measures 0.4 GB at the peak of 50 calls at once. Cached histories take up to 0.3 GB.
  resources:
    requests: {cpu: "1", memory: 3Gi}
    limits: {memory: 4Gi}
