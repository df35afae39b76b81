apiVersion: v2
name: genk8s
description: The genk8s platform, installed once in each namespace that trains.
type: application
version: 0.1.0
appVersion: 0.1.0
