"""`make test-gpu`: the tests that need a GPU, and then the speed of each family's main preset."""
