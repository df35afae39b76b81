"""`genk8s profile`: asking a live run for a trace, and reading where the time went."""
