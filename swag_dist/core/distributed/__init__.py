"""Everything that talks to other ranks: the mesh, the aggregator and parallel snapshots."""
