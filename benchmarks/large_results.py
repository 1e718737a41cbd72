"""An upstream with one tool for each common kind of large result.

python -m benchmarks.large_results --port N
"""

import base64
import random
import sys
from functools import cache

from msgspec import Raw
from msgspec.json import encode

from benchmarks.upstream import TOOLS, Upstream, build_blob, build_definition, build_text_result


def _build_text_result(size):
    return build_text_result(build_blob(size))


def _build_image_result(size):
    data = base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()
    return {"content": [{"type": "image", "mimeType": "image/png", "data": data}]}


def _build_table_result(size):
    def build_row(index):
        return {"gene_id": f"G{index:07}", "tags": ["dna", "repair"], "score": {"value": 0.9134}}

    rows = [build_row(index) for index in range(size // (len(encode(build_row(0))) + 1))]
    return {"content": [], "structuredContent": {"rows": rows}}


RESULT_BUILDERS = {
    "text": _build_text_result,
    "image": _build_image_result,
    "table": _build_table_result,
}


@cache
def _encode_result(kind, size):
    return {key: Raw(encode(value)) for key, value in RESULT_BUILDERS[kind](size).items()}


class _LargeResultUpstream(Upstream):
    async def call(self, name, arguments):
        if name in RESULT_BUILDERS:
            return dict(_encode_result(name, arguments["size"]))
        return await super().call(name, arguments)


if __name__ == "__main__":
    large_tools = [
        build_definition(kind, "Returns `size` bytes.", {"size": {"type": "integer"}})
        for kind in RESULT_BUILDERS
    ]
    _LargeResultUpstream(tools=TOOLS + large_tools).serve(int(sys.argv[2]))
