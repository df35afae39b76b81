"""The largest counts that commands take. They lie far above real use, and catch a slip before it fills a machine."""

MOST_SAMPLES = 10_000_000
MOST_PROCESSES = 256
