"""One replica as a group of ranks, a process each: who holds what, how they exchange data, and how they end."""
