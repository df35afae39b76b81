"""The sub-commands. Each imports what is slow (torch, kubernetes, boto3) only when it runs."""
