"""Files on any pyarrow filesystem: Arrow shards and the JSON manifests that name them."""
