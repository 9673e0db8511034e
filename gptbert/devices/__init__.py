"""The mesh, sharding rules and compilation."""
