"""Where a stopped service's rows and unread messages go when it gets more partitions.

Everything here is worked out from the table as it stands, and each move is one atomic group. So a
resize that is killed can be run again: what has moved is already at home, and the rest is not.
"""
