"""The networks of both back ends, their adapters, and the reading and writing of their weights."""
