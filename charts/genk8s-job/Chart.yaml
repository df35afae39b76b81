apiVersion: v2
name: genk8s-job
description: One training run. The release's name is the job's.
type: application
version: 0.1.0
appVersion: 0.1.0
