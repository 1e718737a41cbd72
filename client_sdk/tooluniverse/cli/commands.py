"""The table of commands. `tu --help` prints it without loading the parser."""

# Per group: the command name, its "module:attribute" in this package, and its help summary.
COMMANDS = {
    "Serve": [
        ("up", "mesh_servers:run_mesh", "Run the whole mesh in one process."),
        ("serve", "serve:serve_tools", "Serve Python files' tools, or every tool on stdio."),
        ("registry", "mesh_servers:run_registry", "Run a cluster's registry."),
        ("invoker", "mesh_servers:run_invoker", "Run a cluster's invoker."),
        ("bridge", "mesh_servers:run_bridge", "Run a cluster's MCP bridge."),
    ],
    "Use tools": [
        ("list", "query:list_tools", "List tools or their categories."),
        ("grep", "query:grep_tools", "Match text in tools' names or descriptions."),
        ("find", "query:find_tools", "Rank tools by relevance to a query."),
        ("info", "query:show_tool_info", "Show tools' descriptions and parameters."),
        ("run", "run:run_tool", "Call a tool."),
        ("batch", "batch.command:run_batch", "Call a tool for each row of a file, resumably."),
        ("task", "tasks:app", "List, wait for and cancel the tasks of a running mesh."),
        ("test", "test:run_tool_tests", "Call a tool with examples, and check its results."),
        ("status", "status:show_status", "Show upstreams' health and recent failures."),
        ("doctor", "doctor:run_checks", "Check the setup, and report what to fix."),
    ],
    "Configure": [
        ("connect", "connections:add_connection", "Add an MCP server or a published tool."),
        ("connections", "connections:list_connections", "List the connections."),
        ("disconnect", "connections:remove_connection", "Remove a connection."),
        ("apply", "config:apply_configs", "Store the upstreams and tools of config files."),
        ("delete", "config:delete_configs", "Delete stored upstreams or tools."),
        ("export", "config:export_configs", "Print the stored config as YAML."),
        ("key", "keys:app", "Create, list and revoke API keys."),
        ("accept", "accept:app", "Accept a replaced database or idempotency store."),
        ("catalog", "catalog:app", "Install ToolUniverse's scientific tools."),
    ],
    "Share": [
        ("computers", "sharing:list_computers", "List the computers that share tools."),
        ("publish", "sharing:publish_tool", "Test one shared tool, and create its public page."),
        ("unpublish", "sharing:unpublish_tool", "Remove a tool's publication."),
        ("service", "service:app", "Share tools from a background service."),
    ],
    "Shell": [("completion", "app:print_completion", "Print a shell's completion script.")],
}


def format_overview() -> str:
    lines = ["Usage: tu [-v | -q] COMMAND", "", "A gateway for AI agents' tool calls."]
    for title, commands in COMMANDS.items():
        lines += ["", f"{title}:", *(f"  {name:<13}{summary}" for name, _, summary in commands)]
    lines += ["", "`tu COMMAND --help` shows details. -v logs more, and -q logs errors only."]
    return "\n".join(lines)
