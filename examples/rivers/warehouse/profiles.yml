rivers:
  target: local
  outputs:
    local:
      type: duckdb
      path: "{{ env_var('RIVERS_DATABASE', '../rivers.duckdb') }}"
      schema: public
