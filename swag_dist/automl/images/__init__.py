"""What images need beyond the engine's folders and shards: masks, lists of files, and a backbone's processor."""
