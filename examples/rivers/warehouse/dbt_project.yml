name: rivers
profile: rivers
flags:
  send_anonymous_usage_stats: false
models:
  +materialized: table
