# Replace the URLs with your own, then run: tu apply examples/mesh.yaml
upstreams:
  # Two replicas of one MCP server. Its tools are exposed as papers_<name>.
  - name: papers
    urls: [http://127.0.0.1:9001/mcp, http://127.0.0.1:9002/mcp]
    auth_env: PAPERS_TOKEN # only the environment variable's name is stored, never its value
    policy:
      timeout: 30
      rate_limit: {per_second: 3}
    tools:
      search: {repeatable: true, cache: {ttl: 300, stale_if_error: 3600}}

tools:
  # A declarative REST tool. A GET request is retried after a transient failure.
  - name: gene
    type: BaseRESTTool
    description: Look up a gene by its symbol.
    parameter:
      type: object
      properties: {symbol: {type: string}}
      required: [symbol]
    fields: {endpoint: "http://127.0.0.1:9003/genes/{symbol}"}
