"""The documented limits. Input that exceeds one is rejected."""

from mesh_core.errors import TooLargeError

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
MAX_WEBSOCKET_MESSAGE_BYTES = 256 * 1024
MAX_DEPTH = 128
MAX_TOOLS = 100_000
MAX_SCHEMA_REFERENCES = 10_000
MAX_QUEUED_CALLS = 1024
MAX_IDEMPOTENCY_KEY_LENGTH = 256
# Limits on stored tasks, at which a new one is refused. The bytes are of arguments and results.
MAX_UNFINISHED_TASKS_PER_CALLER = 1_000
MAX_UNFINISHED_TASKS = 10_000
MAX_TASKS_PER_CALLER = 10_000
MAX_TASKS = 100_000
MAX_TASK_BYTES_PER_CALLER = 256 * 1024 * 1024
MAX_TASK_BYTES = 1024 * 1024 * 1024
TASK_RETENTION_SECONDS = 24 * 3600
# Limits on an upstream's HTTP response.
MAX_HEADER_BYTES = 64 * 1024
MAX_HEADER_COUNT = 256
# Every process stores a tunnel agent's tool list, which no admin has reviewed.
MAX_COMPUTER_TOOLS = 1_000
MAX_COMPUTER_LISTING_BYTES = 2 * 1024 * 1024

# Message fragments. A `TooLargeError` with only `TOO_LARGE` or `TOO_DEEP` needs the caller to
# prepend the subject: "The request is ...".
SIZE_LIMIT = f"the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
TOO_LARGE = f"larger than {SIZE_LIMIT}"
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise TooLargeError(TOO_LARGE)
