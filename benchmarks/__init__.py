"""Each module measures one thing beside its peer, in one run. `python -m benchmarks [NAME...]` runs them."""
