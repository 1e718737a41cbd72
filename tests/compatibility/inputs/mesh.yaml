upstreams:
  # Cache keys include the command, so it holds references and no path.
  - name: shop
    command: ["${env:FIXTURE_PYTHON}", "${env:FIXTURE_SERVER}"]
    env: {API_TOKEN: fixture-secret-0123456789, MARKER_FILE: "${env:FIXTURE_MARKER_FILE}"}
    policy: {timeout: 60, rate_limit: {per_second: 100, burst: 10}}
    tools:
      search: {repeatable: true, cache: {ttl: 1000000000}}
tools:
  - name: gene
    type: BaseRESTTool
    description: Look up a gene.
    parameter: {type: object, properties: {symbol: {type: string}}, required: [symbol]}
    fields:
      endpoint: https://genes.invalid/genes/{symbol}
      params: {format: json}
      lowercase_booleans: true
    settings: {retries: 2, cache: true}
