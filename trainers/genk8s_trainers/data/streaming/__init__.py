"""Reading prepared data from S3 through a bounded cache on the node's disk.

Each reader writes a plan of the pieces that it will need. One background process for each node and data set, the
fetcher, downloads them in that order, and evicts what no plan names. The cache only saves time: a reader that does not
find a piece asks S3 for its records one by one.
"""
