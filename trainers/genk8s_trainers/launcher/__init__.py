"""The elastic launcher: one process on each node that starts, watches and restarts its workers, without torch.

It stands in for torchrun's agent, which kills workers after a fixed 30 s, spends a retry on every lost peer, notices a
lost node only by missed heartbeats, and unpickles what its store holds.
"""
