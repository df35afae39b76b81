"""`genk8s check`: whether a family keeps the promises that the engine makes for it."""
