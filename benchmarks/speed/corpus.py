"""Generates realistic tools and queries from ToolUniverse 1.5.7's catalog."""

import itertools
import json
import random
from functools import cache

import jsonschema_rs

from benchmarks.peers import REFERENCE_BIN


@cache
def _load_catalog():
    [directory] = REFERENCE_BIN.parent.glob("lib/*/site-packages/tooluniverse/data")
    documents = (json.loads(path.read_bytes()) for path in sorted(directory.glob("*_tools.json")))
    configs = (
        config for document in documents if isinstance(document, list) for config in document
    )
    return list({config["name"]: config for config in filter(_is_tool, configs)}.values())


def _is_tool(config):
    schema = config.get("parameter")
    is_object = isinstance(schema, dict) and schema.get("type") == "object"
    return is_object and config.get("description") and jsonschema_rs.meta.is_valid(schema)


def build_definitions(count):
    """Returns MCP tool definitions. If `count` exceeds the catalog, repeats it with new names."""
    copies = ((copy, config) for copy in itertools.count() for config in _load_catalog())
    return [
        {
            "name": f"{config['name']}_{copy}" if copy else config["name"],
            "description": config["description"],
            "inputSchema": config["parameter"],
        }
        for copy, config in itertools.islice(copies, count)
    ]


def build_rest_configs(count, origin):
    return [
        {
            "name": tool["name"],
            "type": "BaseRESTTool",
            "description": tool["description"],
            "parameter": tool["inputSchema"],
            "fields": {"endpoint": f"{origin}/rest/echo"},
        }
        for tool in build_definitions(count)
    ]


def build_queries(count):
    """Returns the first eight words of random descriptions. Common terms slow the search."""
    configs = random.Random(0).sample(_load_catalog(), count)
    return [" ".join(config["description"].split()[:8]) for config in configs]
