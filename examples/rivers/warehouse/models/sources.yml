sources:
  - name: gauges
    schema: public
    tables:
      - name: stations
        config: { meta: { dagster: { asset_key: [stations] } } }
      - name: readings
        config: { meta: { dagster: { asset_key: [readings] } } }
      - name: faults
        config: { meta: { dagster: { asset_key: [faults] } } }
