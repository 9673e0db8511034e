"""Hosts, chips, the mesh, sharding rules and compilation."""
