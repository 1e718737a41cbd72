"""Process-level infrastructure: sockets, threads, asyncio tasks and shutdown."""
