"""The only importer of Ray: the embedded cluster, Train, Tune, Data and Jobs."""
